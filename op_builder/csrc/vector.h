// Vectors of floats, as wide as the compiler flags allow, and their 16-bit storage formats.
// Written with the vector extensions of GCC and Clang, so it builds for any processor.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));  // Two for each lane.
typedef uint16_t ShortBits __attribute__((vector_size(2 * kLanes)));
typedef float HalfOfFloats __attribute__((vector_size(2 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));

enum DType { kFloat32, kBFloat16, kFloat16, kInt16, kInt8 };

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

// `mask` is the result of comparing vectors.
template <class Mask, class Vector>
INLINE Vector select(Mask mask, Vector if_set, Vector otherwise) {
  return mask ? if_set : otherwise;
}

template <class Vector>
INLINE Vector minimum(Vector x, Vector y) { return x < y ? x : y; }
template <class Vector>
INLINE Vector maximum(Vector x, Vector y) { return x > y ? x : y; }

// The vector with `value(lane)` in each lane. Compilers make a constant or a shuffle of it.
template <class Value, int... kLane>
INLINE Bits lanes_of(Value value, std::integer_sequence<int, kLane...>) {
  return Bits{value(kLane)...};
}
template <class Value>
INLINE Bits lanes_of(Value value) {
  return lanes_of(value, std::make_integer_sequence<int, kLanes>{});
}

INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7FFFFFFF); }

#if defined(__AVX512F__)
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Doubles to_doubles(HalfOfFloats x) { return _mm512_cvtps_pd(x); }
INLINE Bits widen(ShortBits x) { return (Bits)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Bits widen_signed(ShortBits x) { return (Bits)_mm512_cvtepi16_epi32((__m256i)x); }
INLINE ShortBits narrow(Bits x) { return (ShortBits)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE Floats decode(ShortBits x, Float16) { return _mm512_cvtph_ps((__m256i)x); }
INLINE ShortBits encode(Floats x, Float16) { return (ShortBits)_mm512_cvtps_ph(x, 0); }
#elif defined(__AVX2__)
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Doubles to_doubles(HalfOfFloats x) { return _mm256_cvtps_pd(x); }
INLINE Bits widen(ShortBits x) { return (Bits)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Bits widen_signed(ShortBits x) { return (Bits)_mm256_cvtepi16_epi32((__m128i)x); }
INLINE ShortBits narrow(Bits x) {
  __m128i low = _mm256_castsi256_si128((__m256i)x), high = _mm256_extracti128_si256((__m256i)x, 1);
  return (ShortBits)_mm_packus_epi32(low, high);
}
INLINE Floats decode(ShortBits x, Float16) { return _mm256_cvtph_ps((__m128i)x); }
INLINE ShortBits encode(Floats x, Float16) { return (ShortBits)_mm256_cvtps_ph(x, 0); }
#else
INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
INLINE Doubles to_doubles(HalfOfFloats x) { return __builtin_convertvector(x, Doubles); }
INLINE Bits widen(ShortBits x) { return __builtin_convertvector(x, Bits); }
INLINE Bits widen_signed(ShortBits x) { return (widen(x) ^ 0x8000) - 0x8000; }
INLINE ShortBits narrow(Bits x) { return __builtin_convertvector(x, ShortBits); }

INLINE Floats decode(ShortBits x, Float16) {
  Bits sign = (widen(x) & 0x8000) << 16, rest = (widen(x) & 0x7FFF) << 13;
  Bits finite = (Bits)((Floats)rest * 0x1p112f);  // The exponent's bias goes from 15 to 127.
  return (Floats)(sign | select(rest >= 0x0F800000, rest | 0x7F800000, finite));
}

INLINE ShortBits encode(Floats x, Float16) {
  Floats size = magnitude(x);
  Bits normal = ((Bits)size - (112 << 23) + 0xFFF + ((Bits)size >> 13 & 1)) >> 13;
  // Floats from 0.5 up are spaced like fp16's subnormals, so this addition does the rounding.
  Bits subnormal = (Bits)(size + 0.5f) - 0x3F000000;
  Bits inf_or_nan = 0x7C00 | ((Bits)(x != x) & 0x200);
  Bits bits = select(size < 0x1p16f, select(size < 0x1p-14f, subnormal, normal), inf_or_nan);
  return narrow(bits | ((Bits)x >> 16 & 0x8000));
}
#endif

// The nearest value that the format can hold, with ties to even.
INLINE Floats rounded(Floats x, float) { return x; }
INLINE Floats rounded(Floats x, Float16 format) { return decode(encode(x, format), format); }
INLINE Floats rounded(Floats x, BFloat16) {
  Bits carried = (Bits)x + 0x7FFF + ((Bits)x >> 16 & 1);
  return (Floats)select(x == x, carried & 0xFFFF0000, Bits{} + 0x7FC00000);
}

INLINE Floats decode(ShortBits x, BFloat16) { return (Floats)(widen(x) << 16); }
INLINE ShortBits encode(Floats x, BFloat16 format) {
  return narrow((Bits)rounded(x, format) >> 16);
}

// Loads and stores take any alignment. They touch only the first `lanes` elements, and a load
// fills the others with zeros. For a constant kLanes the copies become single instructions.

INLINE Floats load(const float* from, int lanes) {
  Floats x = {};
  memcpy(&x, from, lanes * sizeof *from);
  return x;
}

template <class Short>
INLINE Floats load(const Short* from, int lanes) {
  ShortBits x = {};
  memcpy(&x, from, lanes * sizeof *from);
  return decode(x, Short{});
}

INLINE void store(float* to, Floats x, int lanes) { memcpy(to, &x, lanes * sizeof *to); }

template <class Short>
INLINE void store(Short* to, Floats x, int lanes) {
  ShortBits encoded = encode(x, Short{});
  memcpy(to, &encoded, lanes * sizeof *to);
}
