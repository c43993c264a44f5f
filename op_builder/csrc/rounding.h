// Note [Stochastic rounding] in rounding.py explains these.
#pragma once

#include "vector.h"

constexpr int kBlock = 16;
constexpr uint32_t kBlockFactor = 0x2C1B3C6D, kLaneFactor = 0x61C88647;
constexpr uint32_t kMomentFactor = 0x297A2D39, kMasterFactor = 0x45D9F3B5;

// For the vector that starts at element `at`. The high bits are the random ones.
INLINE Bits noise(uint32_t seed, uint64_t at, uint32_t factor) {
  uint32_t hash = seed + (uint32_t)(at / kBlock) * kBlockFactor;
  hash = (hash ^ hash >> 16) * factor;
  if (kLanes < kBlock) hash += at % kBlock * kLaneFactor;
  return hash + lanes_of([](int lane) INLINE_LAMBDA { return lane * kLaneFactor; });
}

// The bits of a value without a sign, such that dropping the lowest `kDropped` rounds it.
template <int kDropped>
INLINE Bits with_noise(Floats size, Bits noise) {
  return minimum((Bits)size, Bits{} + 0x7FC00000) + (noise >> (32 - kDropped));
}

// fp32 needs no rounding, and the compiler drops the noise.
INLINE void store(float* to, Floats x, Bits, int lanes) { store(to, x, lanes); }

INLINE void store(BFloat16* to, Floats x, Bits noise, int lanes) {
  ShortBits bits = narrow((with_noise<16>(magnitude(x), noise) | ((Bits)x & 0x80000000)) >> 16);
  memcpy(to, &bits, lanes * sizeof *to);
}
