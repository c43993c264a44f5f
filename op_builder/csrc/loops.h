// How the kernels walk memory: segments are cut into chunks for threads, and chunks into vectors.
#pragma once

#include <pthread.h>

#include "vector.h"

// Chunks do not depend on the number of threads, so neither does any result.
// tables.py numbers them, and host_ops.py has the same constant.
constexpr int64_t kChunk = 1 << 16;

// Elements [begin, end) of one segment.
struct Chunk {
  int64_t index, segment, begin, end;
};

// The first two columns of every table, as tables.py lays it out.
struct Extent {
  int64_t length, first_chunk;
};

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
static bool forked = false;
static const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Runs on OpenMP's pool, which is torch's too: other threads would compete with its spinning ones.
template <class Segment, class Work>
void for_each_chunk(const Segment* segments, int64_t count, int threads, Work work) {
  const Extent& last = segments[count - 1];
  const int64_t chunks = last.first_chunk + (last.length + kChunk - 1) / kChunk;
  // A smaller team than torch's would make OpenMP end threads and start them again.
#pragma omp parallel for schedule(guided) num_threads(threads) if (chunks > 1 && !forked)
  for (int64_t index = 0; index < chunks; ++index) {
    int64_t low = 0, high = count;
    while (high - low > 1) {
      int64_t middle = (low + high) / 2;
      (segments[middle].first_chunk <= index ? low : high) = middle;
    }
    int64_t begin = (index - segments[low].first_chunk) * kChunk, length = segments[low].length;
    work(Chunk{index, low, begin, begin + kChunk < length ? begin + kChunk : length});
  }
}

// One core reaches its memory bandwidth only with many loads in flight, and the hardware's own
// prefetcher stops at every page. Past the end of a tensor this is harmless.
INLINE void prefetch(const void* at) { __builtin_prefetch((const char*)at + 2048); }

// Calls `work(offset, lanes)` for each vector of the chunk, going through `kStreams` parts of it
// side by side. A kernel with a single tensor needs several to keep enough loads in flight.
// A larger `kWidth` gives it that many elements at a time.
template <int kStreams, int kWidth = kLanes, class Work>
INLINE void for_each_vector(Chunk chunk, Work work) {
  const int64_t stride = (uint64_t)(chunk.end - chunk.begin) / (kStreams * kWidth) * kWidth;
  for (int64_t at = chunk.begin; at < chunk.begin + stride; at += kWidth)
    for (int stream = 0; stream < kStreams; ++stream) work(at + stream * stride, kWidth);
  for (int64_t at = chunk.begin + kStreams * stride; at < chunk.end; at += kWidth)
    work(at, chunk.end - at < kWidth ? chunk.end - at : kWidth);
}
