// The ops for host memory, behind a plain C interface. reference.py defines what they compute.
// Each takes a table of segments from tables.py, none of them empty, and the codes of its dtypes.
#include <math.h>

#include <atomic>
#include <vector>

#include "adam.h"
#include "columns.h"
#include "loops.h"

namespace {

// Calls `work` with a value whose type is the one that `dtype` names.
template <class Work>
void with_type(int dtype, Work work) {
  if (dtype == kBFloat16) return work(BFloat16{});
  if (dtype == kFloat16) return work(Float16{});
  work(float{});
}

struct Span : Extent {
  void* data;
};

struct PackSegment : Extent {
  void *target, *source;
};

// A run of a sum. Its unpacked part is `source`, scaled, or zeros if there is none.
struct SumSegment : Extent {
  int64_t offset;
  void* source;
};

// A float's square is exact in a double, and cannot overflow there.
template <class T>
double sum_squares(const T* data, Chunk chunk) {
  Doubles low = {}, high = {};
  for_each_vector<4>(chunk, [&](int64_t at, int lanes) INLINE_LAMBDA {
    prefetch(data + at);
    Floats x = load(data + at, lanes);
    HalfOfFloats halves[2];
    memcpy(halves, &x, sizeof x);
    low += to_doubles(halves[0]) * to_doubles(halves[0]);
    high += to_doubles(halves[1]) * to_doubles(halves[1]);
  });
  double total = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) total += low[lane] + high[lane];
  return total;
}

template <class T>
void scale(T* data, float multiplier, Chunk chunk) {
  for_each_vector<4>(chunk, [=](int64_t at, int lanes) INLINE_LAMBDA {
    prefetch(data + at);
    store(data + at, load(data + at, lanes) * multiplier, lanes);
  });
}

// Whether a sum of `x * 0` shows that every x was finite.
bool is_clean(Floats probe) {
  for (int lane = 0; lane < kLanes; ++lane)
    if (probe[lane] != 0) return false;
  return true;
}

// A null part is the unpacked one. Returns whether its source is finite.
template <class Source, class Total, class Part>
bool accumulate(const SumSegment segment, Total* total, const Part* const* parts, int count,
                float multiplier, bool overwrite, Chunk chunk) {
  const Source* source = (const Source*)segment.source;
  total += segment.offset;
  Floats probe = {};
  for_each_vector<1>(chunk, [&](int64_t at, int lanes) INLINE_LAMBDA {
    auto value_of = [&](const Part* part) INLINE_LAMBDA {
      if (part) {
        prefetch(part + segment.offset + at);
        return load(part + segment.offset + at, lanes);
      }
      if (!source) return Floats{};
      prefetch(source + at);
      Floats x = load(source + at, lanes);
      probe += x * 0;
      return rounded(x * multiplier, Part{});
    };
    prefetch(total + at);
    Floats sum = value_of(parts[0]);
    for (int part = 1; part < count; ++part) sum += value_of(parts[part]);
    store(total + at, overwrite ? sum : load(total + at, lanes) + sum, lanes);
  });
  return is_clean(probe);
}

// Returns whether the source is finite.
template <class Target, class Source>
bool pack(Target* target, const Source* source, float multiplier, Chunk chunk) {
  Floats probe = {};
  for_each_vector<2>(chunk, [&](int64_t at, int lanes) INLINE_LAMBDA {
    prefetch(source + at);
    prefetch(target + at);
    Floats x = load(source + at, lanes);
    probe += x * 0;
    store(target + at, x * multiplier, lanes);
  });
  return is_clean(probe);
}

}  // namespace

extern "C" {

// Leaves each chunk's sum in `sums`.
void zerocore_sum_squares(const Span* spans, int64_t count, int threads, int dtype, double* sums) {
  for_each_chunk(spans, count, threads, [=](Chunk chunk) {
    with_type(dtype, [&](auto type) {
      sums[chunk.index] = sum_squares((decltype(type)*)spans[chunk.segment].data, chunk);
    });
  });
}

void zerocore_scale(const Span* spans, int64_t count, int threads, int dtype, float multiplier) {
  for_each_chunk(spans, count, threads, [=](Chunk chunk) {
    with_type(dtype, [&](auto type) {
      scale((decltype(type)*)spans[chunk.segment].data, multiplier, chunk);
    });
  });
}

void zerocore_adam(const AdamSegment* segments, int64_t count, int threads, int grad_dtype,
                   int master_dtype, int weight_dtype, int moment_dtype,
                   const AdamConstants* constants) {
  for_each_chunk(segments, count, threads, [=](Chunk chunk) {
    auto run = [&](auto master, auto weight) {
      using Master = decltype(master);
      using Weight = decltype(weight);
      auto kernel = moment_dtype == kInt8       ? Adam<Master, Weight, int8_t>::run
                    : moment_dtype == kBFloat16 ? Adam<Master, Weight, BFloat16>::run
                                                : Adam<Master, Weight, float>::run;
      kernel(segments[chunk.segment], *constants, grad_dtype, chunk);
    };
    if (master_dtype == kInt16) return run(uint16_t{}, BFloat16{});
    if (master_dtype == kBFloat16) return run(BFloat16{}, float{});
    with_type(weight_dtype, [&](auto weight) { run(float{}, weight); });
  });
}

// This and the next return a probe: 0, or NaN if a source has an Inf or a NaN.
float zerocore_accumulate(const SumSegment* segments, int64_t count, int threads, int total_dtype,
                          void* total, int part_dtype, void** parts, int part_count,
                          int source_dtype, float multiplier, bool overwrite) {
  std::atomic<float> probe = 0;
  for_each_chunk(segments, count, threads, [&](Chunk chunk) {
    with_type(total_dtype, [&](auto sum) {
      with_type(part_dtype, [&](auto part) {
        with_type(source_dtype, [&](auto from) {
          if (!accumulate<decltype(from)>(segments[chunk.segment], (decltype(sum)*)total,
                                          (decltype(part)**)parts, part_count, multiplier,
                                          overwrite, chunk))
            probe = NAN;
        });
      });
    });
  });
  return probe;
}

float zerocore_pack(const PackSegment* segments, int64_t count, int threads, int target_dtype,
                    int source_dtype, float multiplier) {
  std::atomic<float> probe = 0;
  for_each_chunk(segments, count, threads, [&](Chunk chunk) {
    with_type(target_dtype, [&](auto to) {
      with_type(source_dtype, [&](auto from) {
        const PackSegment& segment = segments[chunk.segment];
        if (!pack((decltype(to)*)segment.target, (decltype(from)*)segment.source, multiplier, chunk))
          probe = NAN;
      });
    });
  });
  return probe;
}

void zerocore_move_columns(const Strip* strips, int64_t count, int threads, int dtype,
                           const int32_t* indices, void* packed, void* flat, bool gathers) {
  for_each_chunk(strips, count, threads, [=](Chunk chunk) {
    with_type(dtype, [&](auto type) {
      using T = decltype(type);
      auto move = gathers ? move_columns<true, T> : move_columns<false, T>;
      move(strips[chunk.segment], indices, (T*)packed, (T*)flat, chunk);
    });
  });
}

void zerocore_column_squares(const ColumnSegment* segments, int64_t count, int threads, int dtype) {
  for_each_chunk(segments, count, threads, [=](Chunk chunk) {
    with_type(dtype, [&](auto type) {
      column_squares<decltype(type)>(segments[chunk.segment], chunk);
    });
  });
}

// `parts` has the targets, then the sources. A chunk stands for the rows that start in it.
void zerocore_repack(const PackedPart* parts, int target_count, int source_count, int threads,
                     int64_t first_row, int64_t rows, int64_t width) {
  const Extent extent{rows * width, 0};
  for_each_chunk(&extent, 1, threads, [=](Chunk chunk) {
    const int64_t begin = (chunk.begin + width - 1) / width, end = (chunk.end + width - 1) / width;
    std::vector<float> row(begin < end ? width : 0);
    repack_rows(parts, target_count, parts + target_count, source_count, row.data(),
                first_row + begin, first_row + end);
  });
}

void zerocore_add_scaled(float* total, int64_t length, int threads, int dtype, void** parts,
                         const float* multipliers, int count, bool overwrite) {
  const Extent extent{length, 0};
  for_each_chunk(&extent, 1, threads, [=](Chunk chunk) {
    with_type(dtype, [&](auto type) {
      add_scaled(total, (decltype(type)**)parts, multipliers, count, overwrite, chunk);
    });
  });
}

}  // extern "C"
