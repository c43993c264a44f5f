// Loads and stores of an fp32 master that is a bf16 weight, a remainder and a tie bit.
// Note [Split master] in split_master.py has the format.
#pragma once

#include "vector.h"

// The lanes in which `x` is `value`, a bit for each.
INLINE uint32_t lanes_equal_to(Bits x, uint32_t value) {
#if defined(__AVX512F__)
  return _mm512_cmpeq_epi32_mask((__m512i)x, _mm512_set1_epi32(value));
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(x == value));
#else
  uint32_t mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= (x[lane] == value) << lane;
  return mask;
#endif
}

// Where a vector's tie bits are. With four lanes they are half a byte.
struct TieBits {
  uint8_t* bytes;
  int size, shift;

  INLINE TieBits(uint8_t* ties, uint64_t at, int lanes)
      : bytes(ties + at / 8), size((lanes + 7) / 8), shift(kLanes < 8 ? at % 8 : 0) {}

  INLINE uint32_t load() const {
    uint32_t bits = size > 1 ? bytes[0] | bytes[1] << 8 : bytes[0];
    return bits >> shift & ((1 << kLanes) - 1);
  }

  INLINE void flip(uint32_t bits) const {
    for (int byte = 0; byte < size; ++byte) bytes[byte] ^= bits << shift >> 8 * byte;
  }
};

// One element in 2^17 has its tie bit set, so the two branches below are seldom taken.

INLINE Floats join(Floats weight, const uint16_t* remainders, uint32_t ties, int lanes) {
  ShortBits low = {};
  memcpy(&low, remainders, lanes * sizeof *remainders);
  Bits bits = (Bits)weight + (widen(low) ^ 0x8000) - 0x8000;  // Which extends the sign.
  if (__builtin_expect(ties, 0)) {
    Bits carries = {};
    for (int lane = 0; lane < kLanes; ++lane) carries[lane] = (ties >> lane & 1) << 16;
    bits += carries;
  }
  return (Floats)bits;
}

INLINE void store_remainder(uint16_t* to, TieBits ties, uint32_t old_ties, Floats master,
                            int lanes) {
  ShortBits low = narrow((Bits)master & 0xFFFF);
  memcpy(to, &low, lanes * sizeof *to);
  uint32_t changed = old_ties ^ lanes_equal_to((Bits)master & 0x1FFFF, 0x8000);
  if (__builtin_expect(changed, 0)) ties.flip(changed);
}
