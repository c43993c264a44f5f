// Adam on one chunk, for each way of storing the master weights and the moments.
#pragma once

#include <float.h>

#include "loops.h"
#include "quantized.h"
#include "split_master.h"

struct AdamSegment : Extent {
  void *master, *grad, *exp_avg, *exp_avg_sq, *weight;
  uint8_t *ties, *exp_avg_scales, *exp_avg_sq_scales;
  int64_t seed;
  double step_size, inverse_root_correction;
  void* result;
};

// In the order of tables.AdamConstants.
struct AdamConstants {
  float grad_multiplier, one_minus_beta1, beta2, one_minus_beta2, eps, l2, decay, adopt_edits;
};

// The branch costs nothing beside the rest of Adam, and saves two thirds of its instantiations.
INLINE Floats load_grad(const void* grads, int dtype, int64_t at, int lanes) {
  auto from = [=](auto* typed) INLINE_LAMBDA {
    prefetch(typed + at);
    return load(typed + at, lanes);
  };
  if (dtype == kFloat32) return from((const float*)grads);
  return dtype == kBFloat16 ? from((const BFloat16*)grads) : from((const Float16*)grads);
}

// What the weights need of the new moments, which is taken before those are rounded.
struct Step {
  Floats numerator, root;
};

// A Weight of float stands for no 16-bit copy, and a Master of uint16_t for the remainder.
template <class Master, class Weight, class Moment>
struct Adam {
  static constexpr bool kHasCopy = sizeof(Weight) == 2, kIsSplit = kHasCopy && sizeof(Master) == 2;
  const AdamSegment segment;
  const AdamConstants c;
  const int grad_dtype;
  Master* const masters = (Master*)segment.master;
  Master* const results = (Master*)segment.result;
  Weight* const weights = (Weight*)segment.weight;
  Moment* const exp_avgs = (Moment*)segment.exp_avg;
  Moment* const exp_avg_sqs = (Moment*)segment.exp_avg_sq;
  const float step_size = segment.step_size, correction = segment.inverse_root_correction;
  const bool has_l2 = c.l2, adopts_edits = kHasCopy && c.adopt_edits;

  INLINE Floats load_master(int64_t at, int lanes) const {
    if constexpr (kIsSplit) {
      return load(SplitMaster{weights, masters, segment.ties}, at, lanes);
    } else {
      Floats master = load(masters + at, lanes);
      if (!adopts_edits) return master;
      Floats weight = load(weights + at, lanes);
      return select(weight == rounded(master, Weight{}), master, weight);
    }
  }

  INLINE Step update_moments(int64_t at, int lanes, Floats& exp_avg, Floats& exp_avg_sq) const {
    prefetch(exp_avgs + at);
    prefetch(exp_avg_sqs + at);
    Floats grad = load_grad(segment.grad, grad_dtype, at, lanes) * c.grad_multiplier;
    if (__builtin_expect(has_l2, 0)) grad += c.l2 * load_master(at, lanes);
    exp_avg += c.one_minus_beta1 * (grad - exp_avg);
    // Without gradients a moment decays to a subnormal and stays there, slowing every later step.
    // A narrower one is rounded on down to zero.
    if (sizeof(Moment) == 4) exp_avg = select(magnitude(exp_avg) < FLT_MIN, Floats{}, exp_avg);
    exp_avg_sq = c.beta2 * exp_avg_sq + c.one_minus_beta2 * grad * grad;
    return Step{step_size * exp_avg, square_root(exp_avg_sq)};
  }

  INLINE void update_weights(int64_t at, int lanes, Step step) const {
    prefetch(masters + at);
    if constexpr (kHasCopy) prefetch(weights + at);
    Floats change = step.numerator / (step.root * correction + c.eps);
    Floats master = load_master(at, lanes) * c.decay - change;
    if constexpr (kIsSplit) {
      store(SplitMaster{weights, masters, segment.ties}, at, master, lanes);
    } else {
      store(results + at, master, noise(segment.seed, at, kMasterFactor), lanes);
      if constexpr (kHasCopy) store(weights + at, master, lanes);
    }
  }

  INLINE void update_vector(int64_t at, int lanes) const {
    Floats exp_avg = load(exp_avgs + at, lanes), exp_avg_sq = load(exp_avg_sqs + at, lanes);
    Step step = update_moments(at, lanes, exp_avg, exp_avg_sq);
    store(exp_avgs + at, exp_avg, noise(segment.seed, at, kMomentFactor), lanes);
    store(exp_avg_sqs + at, exp_avg_sq, noise(segment.seed, at, kMomentFactor), lanes);
    update_weights(at, lanes, step);
  }

  // For 8-bit moments, which arithmetic bounds rather than memory. In two passes over a few blocks,
  // decoding overlaps the square roots and encoding the divisions.
  static constexpr int kTile = 8 * kBlock;

  INLINE void update_tile(uint64_t begin, int length) const {
    const QuantizedMoments moments{exp_avgs, (uint8_t*)exp_avg_sqs, segment.exp_avg_scales,
                                   segment.exp_avg_sq_scales};
    const Chunk tile{0, 0, 0, length};
    Pairs updated[kTile / kLanes];
    Step steps[kTile / kLanes];
    for_each_vector<1>(tile, [&](uint64_t offset, int lanes) INLINE_LAMBDA {
      const uint64_t at = begin + offset, vector = offset / kLanes;
      Floats exp_avg = decode(moments.first + at, moments.first_scales[at / kBlock], lanes);
      Floats exp_avg_sq = decode(moments.second + at, moments.second_scales[at / kBlock], lanes);
      steps[vector] = update_moments(at, lanes, exp_avg, exp_avg_sq);
      updated[vector] = shortened(exp_avg, exp_avg_sq, noise(segment.seed, at, kMomentFactor));
    });
    for_each_vector<1, kBlock>(tile, [&](uint64_t block, int count) INLINE_LAMBDA {
      const Step* own = steps + block / kLanes;
#pragma GCC unroll 4  // Or the number of lanes is no constant, and each load is a call.
      for (int at = 0; at < count; at += kLanes)
        update_weights(begin + block + at, minimum(count - at, kLanes), own[at / kLanes]);
      store(moments, begin + block, updated + block / kLanes, count);
    });
  }

  static void run(const AdamSegment& segment, const AdamConstants& c, int grad_dtype, Chunk chunk) {
    const Adam adam{segment, c, grad_dtype};  // A local, so that no store can alias its members.
    constexpr bool kIsQuantized = sizeof(Moment) == 1;
    for_each_vector<1, kIsQuantized ? kTile : kLanes>(chunk, [&](int64_t at, int n) INLINE_LAMBDA {
      if constexpr (kIsQuantized) adam.update_tile(at, n);
      else adam.update_vector(at, n);
    });
  }
};
