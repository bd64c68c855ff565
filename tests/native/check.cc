// Runs the kernels against their definitions without Python, so that other processors' builds can be emulated.
// Every array has exactly its size, for the sanitizers' sake.

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "attention.h"
#include "cross_entropy.h"
#include "delta.h"
#include "group_norm.h"
#include "grouped.h"
#include "low_rank.h"
#include "packed.h"
#include "paged.h"
#include "winograd.h"

using namespace meshwright;
using Values = std::vector<float>;

std::mt19937 chance(0);

Index up_to(Index most) { return 1 + chance() % most; }

Values noise(Index count) {
  Values values(count);
  for (float& value : values) value = std::normal_distribution<float>()(chance);
  return values;
}

void expect(const char* what, double got, double wanted, double tolerance = 2e-4) {
  if (std::abs(got - wanted) <= tolerance) return;
  std::printf("%s: %g, not %g\n", what, got, wanted);
  std::exit(1);
}

void check_matmul() {
  const Index height = up_to(70), depth = up_to(900), width = up_to(70);
  const Values a = noise(height * depth), b = noise(depth * width);
  const Input left = chance() % 2 ? Input{a.data(), depth} : Input{a.data(), 1, height};
  const Input right = chance() % 2 ? Input{b.data(), width} : Input{b.data(), 1, depth};
  Values out(height * width);
  multiply(left, right, {out.data(), width}, height, depth, width, false);
  for (Index at = 0; at < height * width; ++at) {
    double sum = 0;
    for (Index step = 0; step < depth; ++step) sum += left(at / width, step) * right(step, at % width);
    expect("matmul", out[at], sum, 1e-3);
  }
}

template <int Bits>
void check_packed() {
  const Index num_rows = up_to(20), num_groups = up_to(5), num_outputs = up_to(200), num_inputs = num_groups * kGroup;
  const Index num_panels = divide_up(num_outputs, kPanel), num_words = num_groups * Bits, per_word = 32 / Bits;
  const Index num_pairs = divide_up(num_groups, 2);
  const Values rows = noise(num_rows * num_inputs);
  Values weights = noise(num_outputs * num_inputs), out(num_rows * num_outputs);
  std::vector<uint32_t> words(num_panels * num_words * kPanel), scales(num_panels * num_pairs * kPanel);
  for (Index at = 0; at < num_outputs * num_inputs; ++at) {
    const Index output = at / num_inputs, input = at % num_inputs, panel = output / kPanel, group = input / kGroup;
    uint32_t field = load<uint32_t>(&weights[at]) >> (32 - Bits);
    const uint32_t whole = field << (32 - Bits);
    weights[at] = load<float>(&whole);
    if constexpr (Bits <= 8) {
      const float scale = float((output + group) % 7 - 3) / (1 << Bits);
      scales[(panel * num_pairs + group / 2) * kPanel + output % kPanel] |=
          load<uint32_t>(&scale) >> (group % 2 ? 0 : 16);
      field = chance() >> (32 - Bits);
      weights[at] = (int32_t(field << (32 - Bits)) >> (32 - Bits)) * scale;
    }
    words[(panel * num_words + input / per_word) * kPanel + output % kPanel] |= field << (input % per_word * Bits);
  }
  multiply_packed<Bits>({rows.data(), words.data(), scales.data(), out.data(), num_rows, num_inputs, num_outputs});
  for (Index at = 0; at < num_rows * num_outputs; ++at) {
    const float *row = &rows[at / num_outputs * num_inputs], *column = &weights[at % num_outputs * num_inputs];
    expect("packed", out[at], std::inner_product(row, row + num_inputs, column, 0.0), 3e-3);
  }
}

// Both kinds of attention give the definition's values. The gradients are held to one of their consequences: scaling
// the queries changes the output as scaling the keys does.
void check_attention() {
  const Index seq = up_to(110), num_heads = up_to(3), dim = up_to(20), window = up_to(120);
  const Index num_pages = divide_up(seq, kPageTokens), size = seq * num_heads * dim;
  const Values query = noise(size), key = noise(seq * dim), value = noise(seq * dim), pull = noise(size);
  std::vector<int32_t> first(seq), positions(seq), slots(seq), table(num_pages);
  for (Index at = 0; at < seq; ++at) first[at] = std::max<Index>(0, (positions[at] = at) - window + 1);
  std::iota(table.rbegin(), table.rend(), 0);

  Values out(size), log_sums(seq * num_heads), d_query(size), d_key(size), d_value(size), paged(size);
  const AttentionCall call{query.data(), key.data(), value.data(), first.data(), 1, seq, num_heads, 1, dim, 5, true};
  in_parallel(num_heads, [&](Index head) {
    AttentionHead(call, head).forward(out.data(), log_sums.data());
    AttentionHead(call, head)
        .backward(out.data(), log_sums.data(), pull.data(), d_query.data(), d_key.data(), d_value.data());
  });
  Values keys(num_pages * kPageTokens * round_up(dim, kPageTokens)), values(keys.size());
  const PagedStep step{query.data(),
                       key.data(),
                       value.data(),
                       nullptr,
                       positions.data(),
                       slots.data(),
                       {table.data(), num_pages},
                       {nullptr, 0},
                       paged.data(),
                       seq,
                       num_heads,
                       1,
                       dim,
                       0,
                       window,
                       5};
  PagedAttention(step, keys.data(), values.data()).run();

  double by_queries = 0, by_keys = 0, by_values = 0;
  for (Index at = 0; at < size; ++at) {
    const Index token = at / dim / num_heads, feature = at % dim;
    const float* own = &query[at - feature];
    double total = 0, mixed = 0;
    for (Index seen = first[token]; seen <= token; ++seen) {
      const double weight = std::exp(5 * std::tanh(std::inner_product(own, own + dim, &key[seen * dim], 0.0) / 5));
      total += weight;
      mixed += weight * value[seen * dim + feature];
    }
    expect("attention", out[at], mixed / total);
    expect("paged attention", paged[at], mixed / total);
    by_queries += d_query[at] * query[at];
    by_keys += d_key[at] * key[token * dim + feature];
    by_values += d_value[at] * value[token * dim + feature] - pull[at] * out[at];
  }
  expect("the keys' gradient", by_keys, by_queries, 1e-2);
  expect("the values' gradient", by_values, 0, 1e-2);
}

void check_loss() {
  const Index width = 128 * up_to(20), vocab_size = up_to(width), target = up_to(vocab_size) - 1;
  const Values logits = noise(width);
  Values gradient = logits;
  const float loss = CrossEntropy{width, vocab_size, 0, 0, false}(gradient.data(), target, 1).first;
  double sum = 0;
  for (Index at = 0; at < vocab_size; ++at) sum += std::exp(logits[at]);
  expect("loss", loss, std::log(sum) - logits[target]);
  for (Index at = 0; at < width; ++at) {
    expect("the loss's gradient", gradient[at], (at < vocab_size) * std::exp(logits[at]) / sum - (at == target), 1e-6);
  }
}

double dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// A convolution is linear in its input and in its kernel, so each gradient must give back the output's own product.
void check_convolution() {
  const Index batch = up_to(3), side = 2 * up_to(7), inputs = up_to(40), outputs = up_to(40), places = side * side;
  const Values x = noise(batch * places * inputs), kernel = noise(9 * inputs * outputs);
  const Values pull = noise(batch * places * outputs), no_bias(batch * outputs), no_input_bias(batch * inputs);
  Values out(pull.size()), d_x(x.size()), d_kernel(kernel.size());
  const Images<const float> images{x.data(), batch, side, inputs}, pulled{pull.data(), batch, side, outputs};
  convolve(images, kernel.data(), no_bias.data(), false, {out.data(), batch, side, outputs});
  convolve(pulled, kernel.data(), no_input_bias.data(), true, {d_x.data(), batch, side, inputs});
  kernel_gradient(images, pulled, d_kernel.data());
  for (Index at = 0; at < Index(out.size()); at += 7) {
    const Index image = at / outputs / places, place = at / outputs % places;
    double sum = 0;
    for (Index step = 0; step < 9 * inputs; ++step) {
      const Index row = place / side + step / inputs / 3 - 1, column = place % side + step / inputs % 3 - 1;
      if (row < 0 || row >= side || column < 0 || column >= side) continue;
      sum += x[(image * places + row * side + column) * inputs + step % inputs] * kernel[step * outputs + at % outputs];
    }
    expect("convolution", out[at], sum);
  }
  expect("the input's gradient", dot(d_x, x), dot(pull, out), 2e-2);
  expect("the kernel's gradient", dot(d_kernel, kernel), dot(pull, out), 2e-2);
}

// With one group and no gain, the output has a mean square of 1, and scaling the input changes nothing.
void check_group_norm() {
  const Index num_places = 4 + up_to(30), width = up_to(50);
  const Values x = noise(num_places * width), pull = noise(x.size()), gain(width, 1), offset(width);
  Values out(x.size()), d_x(x.size()), d_gain(width), d_offset(width);
  GroupNorm{num_places, width, 1, 1e-9, false, x.data(), gain.data(), offset.data()}.forward(out.data());
  expect("group norm", dot(out, out) / out.size(), 1);
  GroupNorm{num_places, width, 1, 1e-9, true, x.data(), gain.data(), offset.data()}.backward(
      pull.data(), d_x.data(), d_gain.data(), d_offset.data());
  expect("its gradient", dot(d_x, x), 0, 1e-3);
}

// Small groups run their products within a task, and large ones share theirs out.
void check_groups() {
  const Index num_experts = up_to(12), depth = up_to(40), width = up_to(70);
  std::vector<int32_t> counts(num_experts);
  for (int32_t& count : counts) count = chance() % 4 ? chance() % 5 : 30;
  const Index height = std::accumulate(counts.begin(), counts.end(), 0);
  const Values rows = noise(height * depth), matrices = noise(num_experts * depth * width);
  Values out(height * width);
  for_groups(counts.data(), num_experts, [&](Group group) {
    multiply({&rows[group.start * depth], depth}, {&matrices[group.expert * depth * width], width},
             {&out[group.start * width], width}, group.count, depth, width, false);
  });
  for (Index expert = 0, row = 0; expert < num_experts; ++expert) {
    for (Index left = counts[expert]; left > 0; --left, ++row) {
      double sum = 0;
      for (Index at = 0; at < depth; ++at) sum += rows[row * depth + at] * matrices[(expert * depth + at) * width];
      expect("grouped product", out[row * width], sum);
    }
  }
}

// The engine's kernel against training's. The output is linear in the queries and in the values, so either times its
// gradient is the output times its own.
void check_delta() {
  const Index length = up_to(30), key_dim = up_to(9), value_dim = up_to(80);
  Values query = noise(length * key_dim), key = noise(length * key_dim), value = noise(length * value_dim);
  for (float& each : key) each *= 0.3f;
  const Values log_decay(length, -0.1f), strength(length, 0.6f), pull = noise(value.size());
  Values out(value.size()), state(key_dim * value_dim), stepped(value_dim);
  Values d_query(query.size()), d_key(key.size()), d_value(value.size()), d_decay(length), d_strength(length);
  const DeltaSequence sequence(
      {{query.data(), key_dim}, {key.data(), key_dim}, {value.data(), value_dim}, {log_decay.data(), 1},
       {strength.data(), 1}},
      length, key_dim, value_dim);
  sequence.forward({out.data(), value_dim});
  sequence.backward({pull.data(), value_dim}, {{d_query.data(), key_dim}, {d_key.data(), key_dim},
                                               {d_value.data(), value_dim}, {d_decay.data(), 1},
                                               {d_strength.data(), 1}});
  for (Index token = 0; token < length; ++token) {
    DeltaHead{key_dim, value_dim}.step(&query[token * key_dim], &key[token * key_dim], &value[token * value_dim], -0.1f,
                                       0.6f, token ? state.data() : nullptr, state.data(), stepped.data());
    for (Index at = 0; at < value_dim; ++at) expect("delta rule", stepped[at], out[token * value_dim + at]);
  }
  const auto dot = [](const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.); };
  expect("delta rule's gradient for queries", dot(query, d_query), dot(out, pull), 2e-3);
  expect("delta rule's gradient for values", dot(value, d_value), dot(out, pull), 2e-3);
}

void check_low_rank() {
  const Index num_rows = up_to(9), num_inputs = up_to(70), num_outputs = up_to(70), num_ranks = up_to(12);
  const Values rows = noise(num_rows * num_inputs), down = noise(num_ranks * num_inputs);
  const Values up = noise(num_ranks * num_outputs), before = noise(num_rows * num_outputs);
  std::vector<int32_t> spans(2 * num_rows);
  for (int32_t& edge : spans) edge = up_to(num_ranks + 1) - 1;
  Values out = before;
  LowRankCall{{rows.data(), num_inputs}, {down.data(), num_inputs}, {up.data(), num_outputs}, spans.data(),
              num_rows, num_inputs, num_outputs}.add_to({out.data(), num_outputs});
  for (Index at = 0; at < num_rows * num_outputs; ++at) {
    const Index row = at / num_outputs;
    const float* x = &rows[row * num_inputs];
    double sum = before[at];
    for (Index rank = spans[2 * row]; rank < spans[2 * row + 1]; ++rank) {
      sum += std::inner_product(x, x + num_inputs, &down[rank * num_inputs], 0.) * up[rank * num_outputs + at % num_outputs];
    }
    expect("low rank", out[at], sum, 1e-3);
  }
}

int main() {
  Threads::shared().start(3);
  for (int round = 0; round < 12; ++round) {
    check_matmul();
    check_packed<32>();
    check_packed<16>();
    check_packed<8>();
    check_packed<4>();
    check_attention();
    check_loss();
    check_convolution();
    check_group_norm();
    check_groups();
    check_delta();
    check_low_rank();
  }
  std::printf("%d lanes\n", kLanes);
}
