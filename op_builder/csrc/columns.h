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

// One packed buffer's part of a matrix: elements [first, stop) of the matrix of its columns.
struct PackedPart {
  float* values;
  int64_t first, stop, count;
  const int64_t* places;  // Of a target's columns, in the sources' rows laid end to end.
};

// Rows [begin, end). `row` has room for one.
inline void repack_rows(const PackedPart* targets, int target_count, const PackedPart* sources,
                        int source_count, float* __restrict row, int64_t begin, int64_t end) {
  auto present = [](const PackedPart& part, int64_t start) {
    return std::pair{maximum<int64_t>(part.first - start, 0), minimum(part.stop - start, part.count)};
  };
  for (int64_t number = begin; number < end; ++number) {
    float* place = row;
    for (auto* part = sources; part < sources + source_count; place += part++->count) {
      const auto [low, high] = present(*part, number * part->count);
      const float* from = part->values + (number * part->count + low - part->first);
      if (low < high) memcpy(place + low, from, (high - low) * sizeof(float));
    }
    for (auto* part = targets; part < targets + target_count; ++part) {
      const auto [low, high] = present(*part, number * part->count);
      float* __restrict to = part->values + (number * part->count - part->first);
      const int64_t* places = part->places;
      // The next row's largest part is fetched meanwhile.
      const float* next = sources->values + ((number + 1) * sources->count - sources->first);
      int64_t column = low;
      for (; column + 16 <= high; column += 16) {
        prefetch(to + column);
        __builtin_prefetch(next + column);
#pragma GCC unroll 16
        for (int64_t at = column; at < column + 16; ++at) to[at] = row[places[at]];
      }
      for (; column < high; ++column) to[column] = row[places[column]];
    }
  }
}

template <class T>
void add_scaled(float* total, const T* const* parts, const float* multipliers, int count,
                bool overwrite, Chunk chunk) {
  for_each_vector<1>(chunk, [=](int64_t at, int lanes) INLINE_LAMBDA {
    prefetch(total + at);
    Floats sum = overwrite ? Floats{} : load(total + at, lanes);
    for (int part = 0; part < count; ++part) {
      prefetch(parts[part] + at);
      sum += load(parts[part] + at, lanes) * multipliers[part];
    }
    store(total + at, sum, lanes);
  });
}
