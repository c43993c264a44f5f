// The kernels on columns of row-major matrices. columns.py defines what they compute, and
// column_tables.py their input.
#pragma once

#include "loops.h"

// Packed element i is element `first + i` of the matrix that has only the `count` columns.
struct Strip : Extent {
  int64_t packed_start, origin, first, count, width, first_index;
};

template <bool kGathers, class T>
void move_columns(const Strip strip, const int32_t* indices, T* packed, T* flat, Chunk chunk) {
  packed += strip.packed_start + chunk.begin;
  indices += strip.first_index;
  int64_t left = chunk.end - chunk.begin, column = (strip.first + chunk.begin) % strip.count;
  T* row = flat + (strip.origin + (strip.first + chunk.begin) / strip.count * strip.width);
  if (strip.width == 1) {
    memcpy(kGathers ? packed : row, kGathers ? row : packed, left * sizeof(T));
    return;
  }
  for (; left > 0; row += strip.width, column = 0) {
    const int64_t stop = column + left < strip.count ? column + left : strip.count;
    left -= stop - column;
#pragma GCC unroll 4
    for (; column < stop; ++column, ++packed) {
      T* element = row + indices[column];
      prefetch(element);
      if constexpr (kGathers) *packed = *element;
      else *element = *packed;
    }
  }
}

// A chunk stands for a block of columns, so that one thread adds up each sum, from top to bottom.
struct ColumnSegment : Extent {
  void* values;
  int64_t size, first_column, width;
  double* sums;
};

constexpr int64_t kColumnBlock = 1024;  // As in column_kernels.py.

template <class T>
void column_squares(const ColumnSegment segment, Chunk chunk) {
  const T* values = (const T*)segment.values;
  const int64_t low = chunk.begin / kChunk * kColumnBlock;
  const int64_t high = low + kColumnBlock < segment.width ? low + kColumnBlock : segment.width;
  for (int64_t row = -segment.first_column; row < segment.size; row += segment.width) {
    const int64_t begin = row + low < 0 ? -row : low;
    const int64_t end = row + high > segment.size ? segment.size - row : high;
    if (begin >= end) continue;
    for_each_vector<1>({0, 0, begin, end}, [=](int64_t at, int lanes) INLINE_LAMBDA {
      __builtin_prefetch(values + (row + at + segment.width));
      Floats x = load(values + (row + at), lanes);
      HalfOfFloats halves[2];
      memcpy(halves, &x, sizeof x);
      Doubles sums[2] = {};
      memcpy(sums, segment.sums + at, lanes * sizeof(double));
      sums[0] += to_doubles(halves[0]) * to_doubles(halves[0]);
      sums[1] += to_doubles(halves[1]) * to_doubles(halves[1]);
      memcpy(segment.sums + at, sums, lanes * sizeof(double));
    });
  }
}
