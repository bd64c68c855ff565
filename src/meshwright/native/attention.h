// Attention within whole sequences, a block of queries at a time. The backward pass computes the scores again from each
// query's log-sum-exp (Dao et al. 2022).
#pragma once

#include <cmath>

#include "matmul.h"

namespace meshwright {

struct AttentionCall {
  const float *query, *key, *value;  // [batch][seq][heads][dim]
  const int32_t* first_keys;         // Each query sees the keys from this one to its own, or if not causal to the last.
  Index batch, seq, num_heads, num_kv_heads, dim;
  float soft_cap;
  bool causal;
};

// One query head of one sequence.
class AttentionHead : AttentionCall {
 public:
  AttentionHead(const AttentionCall& call, Index index)
      : AttentionCall(call), example_(index / num_heads), head_(index % num_heads) {
    first_keys += example_ * seq;
  }

  void forward(float* all_out, float* all_log_sums) const {
    float* log_sums = all_log_sums + (example_ * num_heads + head_) * seq;
    static thread_local Scratch memory[3];
    const Panels keys = packed(shared(key).transposed(), dim, seq, memory[0]);
    const Panels values = packed(shared(value), seq, dim, memory[1]);
    const Output scores = block_in(memory[2]), out = own(all_out);

    for (Index row = 0; row < seq; row += kBlock) {
      const Block block = score(row, keys, scores);
      float shares[kBlock];
      for (Index at = 0; at < block.height; ++at) {
        const Exponentials weights = exponentiate(&scores(at, 0), block.padded_width);
        log_sums[row + at] = weights.top + std::log(weights.sum);
        shares[at] = 1 / weights.sum;
      }
      multiply_block(scores, values.from(block.start, 0), out.from(row, 0), block.height, block.width, dim, false);
      for (Index at = 0; at < block.height; ++at) {
        for (Index feature = 0; feature < dim; ++feature) out(row + at, feature) *= shares[at];
      }
    }
  }

  // Each query head gives its own gradients of the keys and values, which the caller sums.
  void backward(const float* all_out, const float* all_log_sums, const float* all_d_out, float* all_d_query,
                float* all_d_key, float* all_d_value) const {
    const float* log_sums = all_log_sums + (example_ * num_heads + head_) * seq;
    const Input out = own(all_out), d_out = own(all_d_out);
    const Output d_query = own(all_d_query), d_key = own(all_d_key), d_value = own(all_d_value);
    static thread_local Scratch memory[6];
    const Panels keys_across = packed(shared(key).transposed(), dim, seq, memory[0]);
    const Panels values_across = packed(shared(value).transposed(), dim, seq, memory[1]);
    const Panels keys = packed(shared(key), seq, dim, memory[2]);
    const Output weights = block_in(memory[3]), d_scores = block_in(memory[4]);
    for (Index row = 0; row < seq; ++row) {
      std::fill_n(&d_key(row, 0), dim, 0.f);
      std::fill_n(&d_value(row, 0), dim, 0.f);
    }

    for (Index row = 0; row < seq; row += kBlock) {
      const auto [height, start, width, padded_width] = score(row, keys_across, weights);
      multiply_block(d_out.from(row, 0), values_across.from(0, start), d_scores, height, dim, padded_width, false);
      for (Index at = 0; at < height; ++at) {
        float mean_pull = 0;
        for (Index feature = 0; feature < dim; ++feature)
          mean_pull += out(row + at, feature) * d_out(row + at, feature);
        through_softmax(&weights(at, 0), &d_scores(at, 0), padded_width, log_sums[row + at], mean_pull);
      }
      multiply_block(d_scores, keys.from(start, 0), d_query.from(row, 0), height, width, dim, false);
      const Panels queries = packed(own(query).from(row, 0), height, dim, memory[5]);
      multiply_block(d_scores.transposed(), queries, d_key.from(start, 0), width, height, dim, true);
      const Panels pulls = packed(d_out.from(row, 0), height, dim, memory[5]);
      multiply_block(weights.transposed(), pulls, d_value.from(start, 0), width, height, dim, true);
    }
  }

 private:
  static constexpr Index kBlock = 48;

  // Its queries see none of the keys before `start`, or from `start + width` on.
  struct Block {
    Index height, start, width, padded_width;
  };

  template <class Number>
  Strided<Number> own(Number* all) const {
    return {all + (example_ * seq * num_heads + head_) * dim, num_heads * dim};
  }

  Input shared(const float* all) const {
    return {all + (example_ * seq * num_kv_heads + head_ / (num_heads / num_kv_heads)) * dim, num_kv_heads * dim};
  }

  static Panels packed(Input matrix, Index depth, Index width, Scratch& memory) {
    const Panels panels{memory.floats(Panels::size(depth, width)), depth};
    panels.pack(matrix, depth, width);
    return panels;
  }

  Output block_in(Scratch& memory) const {
    const Index stride = round_up(seq, 32) + 16;  // Rows a power of two apart would share the cache's sets.
    return {memory.floats(kBlock * stride), stride};
  }

  // Hidden keys score minus infinity.
  Block score(Index row, Panels keys, Output scores) const {
    const Index height = std::min(kBlock, seq - row);
    const Index start = *std::min_element(first_keys + row, first_keys + row + height) / kPanel * kPanel;
    const Index width = (causal ? row + height : seq) - start, padded_width = round_up(width, kPanel);
    multiply_block(own(query).from(row, 0), keys.from(0, start), scores, height, dim, padded_width, false);
    for (Index at = 0; at < height; ++at) {
      float* line = &scores(at, 0);
      if (soft_cap) {
        for (Index key = 0; key < width; key += kLanes) store(line + key, soft_capped(load(line + key), soft_cap));
      }
      std::fill(line, line + (first_keys[row + at] - start), -kInfinity);
      std::fill(line + (causal ? row + at + 1 - start : width), line + padded_width, -kInfinity);
    }
    return {height, start, width, padded_width};
  }

  // Turns scores into weights, and the weights' gradients into the scores'.
  void through_softmax(float* scores, float* gradients, Index count, float log_sum, float mean_pull) const {
    for (Index at = 0; at < count; at += kLanes) {
      const Floats score = load(scores + at), weight = exponential(score - log_sum);
      Floats gradient = weight * (load(gradients + at) - mean_pull);
      if (soft_cap) gradient *= larger(1.f - score * score / (soft_cap * soft_cap), Floats{});
      store(scores + at, weight);
      store(gradients + at, gradient);
    }
  }

  const Index example_, head_;
};

}  // namespace meshwright
