// Loads and stores of an fp32 master that is a bf16 weight, a remainder and a tie bit.
// Note [Split master] in split_master.py has the format.
#pragma once

#include "vector.h"

// Whether some lane is a tie or NaN. Few vectors have one, and the others need no tie bits.
INLINE bool is_special(Floats x) {
  Bits low = (Bits)x << 16;
#if defined(__AVX512F__)
  __mmask16 ties = _mm512_cmpeq_epi32_mask((__m512i)low, _mm512_set1_epi32(INT32_MIN));
  return !_mm512_kortestz(ties, _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q));
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)((low == 0x80000000) | (x != x)));
#else
  auto special = (low == 0x80000000) | (x != x);
  uint64_t halves[2];
  memcpy(halves, &special, sizeof halves);
  return halves[0] | halves[1];
#endif
}

struct SplitMaster {
  BFloat16* weights;
  uint16_t* remainders;
  uint8_t* ties;
};

INLINE Floats load(SplitMaster from, int64_t at, int lanes) {
  ShortBits remainder = {};
  memcpy(&remainder, from.remainders + at, lanes * sizeof *from.remainders);
  Floats weight = load(from.weights + at, lanes);
  Floats master = (Floats)((Bits)weight + widen_signed(remainder));
  if (__builtin_expect(!is_special(master), 1)) return master;

  Bits carries = {};
  for (int lane = 0; lane < lanes; ++lane)
    carries[lane] = (from.ties[(at + lane) / 8] >> (at + lane) % 8 & 1) << 16;
  master = (Floats)((Bits)master + select(widen(remainder) == 0x8000, carries, Bits{}));
  return select(weight == rounded(master, BFloat16{}), master, weight);
}

INLINE void store(SplitMaster to, int64_t at, Floats master, int lanes) {
  ShortBits remainder = narrow((Bits)master & 0xFFFF);
  ShortBits weight = narrow(((Bits)master + 0x8000) >> 16);
  if (__builtin_expect(is_special(master), 0)) {
    weight = encode(master, BFloat16{});
    Bits is_tie = (Bits)(((Bits)master & 0x1FFFF) == 0x8000);
    for (int lane = 0; lane < lanes; ++lane) {
      uint8_t &byte = to.ties[(at + lane) / 8], bit = 1 << (at + lane) % 8;
      byte = (byte & ~bit) | (is_tie[lane] & bit);
    }
  }
  memcpy(to.remainders + at, &remainder, lanes * sizeof *to.remainders);
  memcpy(to.weights + at, &weight, lanes * sizeof *to.weights);
}
