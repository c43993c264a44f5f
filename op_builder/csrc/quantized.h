// Loads and stores of 8-bit moments. Note [8-bit moments] in quantized.py has the format.
#pragma once

#include "rounding.h"

typedef uint8_t Bytes __attribute__((vector_size(16)));  // The first kLanes count.

// A lane's low half is for the first moment, and its high half for the second.
INLINE Pairs pairs(uint32_t low, uint32_t high) { return (Pairs)(Bits{} + (low | high << 16)); }

// `excess` is x - y, or 0 if that is negative.
#if defined(__AVX512F__)
INLINE Bits widen(Bytes x, int8_t) { return (Bits)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE Bits widen(Bytes x, uint8_t) { return (Bits)_mm512_cvtepu8_epi32((__m128i)x); }
INLINE Pairs excess(Pairs x, Pairs y) { return (Pairs)_mm512_subs_epu16((__m512i)x, (__m512i)y); }
INLINE void narrow(Pairs x, Bytes& first, Bytes& second) {
  __m512i fours = _mm512_shuffle_epi8((__m512i)x, _mm512_set1_epi64(0x0E0A06020C080400));
  __m512i order = _mm512_castsi256_si512(_mm256_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13));
  __m256i both = _mm512_castsi512_si256(_mm512_permutexvar_epi32(order, fours));
  first = (Bytes)_mm256_castsi256_si128(both), second = (Bytes)_mm256_extracti128_si256(both, 1);
}
#elif defined(__AVX2__)
INLINE Bits widen(Bytes x, int8_t) { return (Bits)_mm256_cvtepi8_epi32((__m128i)x); }
INLINE Bits widen(Bytes x, uint8_t) { return (Bits)_mm256_cvtepu8_epi32((__m128i)x); }
INLINE Pairs excess(Pairs x, Pairs y) { return (Pairs)_mm256_subs_epu16((__m256i)x, (__m256i)y); }
INLINE void narrow(Pairs x, Bytes& first, Bytes& second) {
  __m256i fours = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(0x0E0A06020C080400));
  __m256i both = _mm256_permutevar8x32_epi32(fours, _mm256_setr_epi32(0, 4, 0, 0, 1, 5, 0, 0));
  first = (Bytes)_mm256_castsi256_si128(both), second = (Bytes)_mm256_extracti128_si256(both, 1);
}
#else
template <class Code>
INLINE Bits widen(Bytes x, Code) {
  return lanes_of([=](int lane) INLINE_LAMBDA { return (uint32_t)(Code)x[lane]; });
}
INLINE Pairs excess(Pairs x, Pairs y) { return maximum(x, y) - y; }
INLINE void narrow(Pairs x, Bytes& first, Bytes& second) {
  for (int lane = 0; lane < kLanes; ++lane)
    first[lane] = ((Bits)x)[lane], second[lane] = ((Bits)x)[lane] >> 16;
}
#endif

INLINE Bytes load_bytes(const void* from, int lanes) {
  typedef uint64_t Words __attribute__((vector_size(16)));
  if constexpr (kLanes <= 8) {  // Filling half a vector in memory would stall its load.
    uint64_t word = 0;
    memcpy(&word, from, lanes);
    return (Bytes)Words{word, 0};
  }
  Bytes bytes = {};
  memcpy(&bytes, from, lanes);
  return bytes;
}

template <class Code>
INLINE Floats decode(const Code* codes, uint32_t scale, int lanes) {
  Bits code = widen(load_bytes(codes, lanes), Code{});
  if (Code(-1) > 0) return (Floats)select(code != 0, (code << 19) + (scale << 23), Bits{});
  // Widening has copied the sign into all the higher bits.
  return (Floats)select((code & 0x7F) != 0, (code << 20 & 0x87F00000) + (scale << 23), Bits{});
}

// Both moments as floats of 12 bits, which have fp32's exponent and their codes' mantissas.
INLINE Pairs shortened(Floats exp_avg, Floats exp_avg_sq, Bits noise) {
  Bits first = select(exp_avg == exp_avg, (Bits)exp_avg + (noise >> 12), (Bits)exp_avg) >> 20;
  return (Pairs)(first | (with_noise<19>(exp_avg_sq, noise) >> 3 & 0xFFFF0000));
}

// In each lane, the largest of all lanes.
template <int kDistance = kLanes / 2>
INLINE Pairs largest_lane(Pairs x) {
  Bits bits = (Bits)x;
  x = maximum(x, (Pairs)lanes_of([=](int lane) INLINE_LAMBDA { return bits[lane ^ kDistance]; }));
  if constexpr (kDistance > 1) return largest_lane<kDistance / 2>(x);
  return x;
}

struct QuantizedMoments {
  int8_t* first;
  uint8_t *second, *first_scales, *second_scales;
};

// Encodes the block at `begin`, from its shortened moments.
INLINE void store(QuantizedMoments to, uint64_t begin, const Pairs* block, int length) {
  Pairs top = {};
#pragma GCC unroll 4
  for (int at = 0; at < length; at += kLanes)
    top = maximum(top, block[at / kLanes] & pairs(0xFF << 3, 0xFF << 4));
  Pairs lowest = excess(largest_lane(top), pairs(15 << 3, 15 << 4));
  to.first_scales[begin / kBlock] = ((Bits)lowest)[0] >> 3;
  to.second_scales[begin / kBlock] = ((Bits)lowest)[0] >> 20;
#pragma GCC unroll 4
  for (int at = 0; at < length; at += kLanes) {
    Pairs both = block[at / kLanes], size = both & pairs(0x7FF, 0xFFF);
    Pairs codes = maximum(excess(size, lowest), minimum(size, pairs(0, 1)));
    Bytes first, second;
    narrow(codes | (both >> 4 & pairs(0x80, 0)), first, second);
    memcpy(to.first + begin + at, &first, minimum(length - at, kLanes));
    memcpy(to.second + begin + at, &second, minimum(length - at, kLanes));
  }
}
