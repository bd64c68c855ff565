// What XLA calls. Each handler checks every shape and index that its kernel relies on.

#include <initializer_list>
#include <tuple>

#include "adam.h"
#include "attention.h"
#include "cross_entropy.h"
#include "delta.h"
#include "group_norm.h"
#include "grouped.h"
#include "low_rank.h"
#include "matmul.h"
#include "packed.h"
#include "paged.h"
#include "taps.h"
#include "winograd.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define REQUIRE(condition) \
  if (!(condition)) return ffi::Error::InvalidArgument(std::string(__func__) + " requires " #condition)
#define HANDLER(name, binding)                                          \
  EXPORT XLA_FFI_Error* meshwright_##name(XLA_FFI_CallFrame* frame) {   \
    static auto* handler = ffi::Ffi::Bind() binding.To(name).release(); \
    return handler->Call(frame);                                        \
  }

namespace meshwright {
namespace {

namespace ffi = xla::ffi;
using ffi::Result;
using Any = ffi::AnyBuffer;
using AnyFloats = ffi::Buffer<ffi::F32>;
using FloatList = ffi::BufferR1<ffi::F32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using Heads = ffi::BufferR3<ffi::F32>;
using BatchedHeads = ffi::BufferR4<ffi::F32>;
using Places = ffi::BufferR3<ffi::F32>;
using Grid = ffi::BufferR4<ffi::F32>;
using Taps = ffi::BufferR4<ffi::F32>;
using PackedWords = ffi::BufferR3<ffi::U32>;
using Matrices = ffi::BufferR3<ffi::F32>;
using ExpertWords = ffi::BufferR4<ffi::U32>;
using States = ffi::BufferR4<ffi::F32>;
using IndexList = ffi::BufferR1<ffi::S32>;
using IndexTable = ffi::BufferR2<ffi::S32>;

template <class Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<Index> shape) {
  const auto sizes = buffer.dimensions();
  return std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end());
}

template <class A, class B>
bool same_shape(const A& a, const B& b) {
  return a.dimensions() == b.dimensions();
}

template <class Buffer>
Index size_of(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

template <class Buffer>
bool in_place(const Buffer& argument, const Buffer& result) {
  return argument.untyped_data() == result.untyped_data() && same_shape(argument, result);
}

Input as_input(const Matrix& matrix, bool transposed) {
  const Input rows{matrix.typed_data(), size_of(matrix, 1)};
  return transposed ? rows.transposed() : rows;
}

ffi::Error matmul(Matrix left, Matrix right, bool left_transposed, bool right_transposed, Result<Matrix> out) {
  const Index height = size_of(left, left_transposed), depth = size_of(left, !left_transposed);
  const Index width = size_of(right, !right_transposed);
  REQUIRE(height > 0 && depth > 0 && width > 0);
  REQUIRE(size_of(right, right_transposed) == depth && has_shape(*out, {height, width}));
  const Output product{out->typed_data(), width};
  multiply(as_input(left, left_transposed), as_input(right, right_transposed), product, height, depth, width, false);
  return ffi::Error::Success();
}

ffi::Error add_outer_products(Matrix old_sums, Matrix left, Matrix right, Result<Matrix> sums) {
  const Index depth = size_of(left, 0), height = size_of(left, 1), width = size_of(right, 1);
  REQUIRE(height > 0 && depth > 0 && width > 0);
  REQUIRE(size_of(right, 0) == depth && has_shape(*sums, {height, width}) && in_place(old_sums, *sums));
  multiply(as_input(left, true), as_input(right, false), {sums->typed_data(), width}, height, depth, width, true);
  return ffi::Error::Success();
}

ffi::Error add_low_rank(Matrix old_sums, Matrix rows, Matrix down, Matrix up, IndexTable spans, Result<Matrix> sums) {
  const Index num_rows = size_of(rows, 0), num_inputs = size_of(rows, 1);
  const Index num_ranks = size_of(up, 0), num_outputs = size_of(up, 1);
  REQUIRE(num_inputs > 0 && has_shape(down, {num_ranks, num_inputs}) && has_shape(spans, {num_rows, 2}));
  REQUIRE(has_shape(*sums, {num_rows, num_outputs}) && in_place(old_sums, *sums));
  const int32_t* edges = spans.typed_data();
  for (Index at = 0; at < 2 * num_rows; ++at) REQUIRE(edges[at] >= 0 && edges[at] <= num_ranks);
  LowRankCall{as_input(rows, false), as_input(down, false), as_input(up, false), edges, num_rows, num_inputs, num_outputs}
      .add_to({sums->typed_data(), num_outputs});
  return ffi::Error::Success();
}

ffi::Error cross_entropy(Matrix logits, IndexList targets, FloatList weights, int64_t vocab_size, float soft_cap,
                         float z_weight, bool below_top, Result<Matrix> gradients, Result<FloatList> losses,
                         Result<FloatList> z_losses) {
  const Index num_tokens = size_of(logits, 0), width = size_of(logits, 1);
  REQUIRE(in_place(logits, *gradients) && width % kLanes == 0 && vocab_size <= width);
  REQUIRE(has_shape(targets, {num_tokens}));
  for (const FloatList& each : {weights, *losses, *z_losses}) REQUIRE(has_shape(each, {num_tokens}));
  const int32_t* ids = targets.typed_data();
  for (Index token = 0; token < num_tokens; ++token) REQUIRE(ids[token] >= 0 && ids[token] < vocab_size);
  const CrossEntropy of_token{width, vocab_size, soft_cap, z_weight, below_top};
  in_parts(num_tokens, 4, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      std::tie(losses->typed_data()[token], z_losses->typed_data()[token]) =
          of_token(gradients->typed_data() + token * width, ids[token], weights.typed_data()[token]);
    }
  });
  return ffi::Error::Success();
}

ffi::Error adam(AnyFloats old_weights, AnyFloats old_means, AnyFloats old_squares, AnyFloats gradients,
                FloatList settings, Result<AnyFloats> weights, Result<AnyFloats> means, Result<AnyFloats> squares) {
  REQUIRE(in_place(old_weights, *weights) && in_place(old_means, *means) && in_place(old_squares, *squares));
  for (const AnyFloats& each : {*weights, *means, *squares}) REQUIRE(same_shape(each, gradients));
  REQUIRE(settings.size_bytes() == sizeof(Adam));
  const Adam update = load<Adam>(settings.typed_data());
  const Index count = gradients.element_count(), part = 1 << 15;  // Fixed parts round alike on any number of threads.
  in_parallel(divide_up(count, part), [&](Index index) {
    const Index at = index * part;
    update(gradients.typed_data() + at, weights->typed_data() + at, means->typed_data() + at,
           squares->typed_data() + at, std::min(part, count - at));
  });
  return ffi::Error::Success();
}

// Whatever axes come before the last three of the words run over experts.
template <class Packed>
ffi::Error check_packed(const Matrix& rows, const Packed& words, const Packed& scales, Index bits, const Matrix& out) {
  const Index num_rows = size_of(rows, 0), num_inputs = size_of(rows, 1);
  const Index num_panels = divide_up(size_of(out, 1), kPanel);
  const auto has_panels = [&](const Packed& buffer, Index num_words) {
    const Index rank = buffer.dimensions().size();
    return size_of(buffer, rank - 3) == num_panels && size_of(buffer, rank - 2) == num_words &&
           size_of(buffer, rank - 1) == kPanel;
  };
  REQUIRE(bits == 32 || bits == 16 || bits == 8 || bits == 4);
  REQUIRE(num_rows > 0 && num_inputs > 0 && num_inputs % kGroup == 0 && size_of(out, 0) == num_rows);
  REQUIRE(has_panels(words, num_inputs * bits / 32) && size_of(words, 0) == size_of(scales, 0));
  REQUIRE(bits > 8 || has_panels(scales, divide_up(num_inputs, 2 * kGroup)));
  return ffi::Error::Success();
}

auto packed_kernel(Index bits) {
  return bits == 32   ? multiply_packed<32>
         : bits == 16 ? multiply_packed<16>
         : bits == 8  ? multiply_packed<8>
                      : multiply_packed<4>;
}

ffi::Error packed_product(Matrix rows, PackedWords words, PackedWords scales, int64_t bits, Result<Matrix> out) {
  if (ffi::Error error = check_packed(rows, words, scales, bits, *out); error.failure()) return error;
  packed_kernel(bits)({rows.typed_data(), words.typed_data(), scales.typed_data(), out->typed_data(), size_of(rows, 0),
                       size_of(rows, 1), size_of(*out, 1)});
  return ffi::Error::Success();
}

// How many rows the groups have together, or -1 if they do not fit these rows and experts.
Index grouped_rows(const IndexList& counts, Index num_experts, Index num_rows) {
  if (!num_experts || !has_shape(counts, {num_experts})) return -1;
  Index total = 0;
  for (Index expert = 0; expert < num_experts; total += counts.typed_data()[expert++]) {
    if (counts.typed_data()[expert] < 0) return -1;
  }
  return total <= num_rows ? total : -1;
}

void zero_from(const Matrix& matrix, Index row) {
  std::fill(matrix.typed_data() + row * size_of(matrix, 1), matrix.typed_data() + matrix.element_count(), 0.f);
}

ffi::Error grouped_product(Matrix rows, Matrices matrices, IndexList counts, bool transposed, Result<Matrix> out) {
  const Index num_experts = size_of(matrices, 0), depth = size_of(rows, 1), width = size_of(matrices, 2 - transposed);
  const Index total = grouped_rows(counts, num_experts, size_of(rows, 0));
  REQUIRE(total >= 0 && depth > 0 && width > 0);
  REQUIRE(size_of(matrices, 1 + transposed) == depth && has_shape(*out, {size_of(rows, 0), width}));
  const Output products{out->typed_data(), width};
  for_groups(counts.typed_data(), num_experts, [&](Group group) {
    const Input matrix{matrices.typed_data() + group.expert * depth * width, size_of(matrices, 2)};
    multiply(as_input(rows, false).from(group.start, 0), transposed ? matrix.transposed() : matrix,
             products.from(group.start, 0), group.count, depth, width, false);
  });
  zero_from(*out, total);
  return ffi::Error::Success();
}

// For each expert, `left.T @ right` over its own rows.
ffi::Error grouped_outer_products(Matrix left, Matrix right, IndexList counts, Result<Matrices> out) {
  const Index num_experts = size_of(*out, 0), height = size_of(left, 1), width = size_of(right, 1);
  REQUIRE(grouped_rows(counts, num_experts, size_of(left, 0)) >= 0 && height > 0 && width > 0);
  REQUIRE(size_of(right, 0) == size_of(left, 0) && has_shape(*out, {num_experts, height, width}));
  const auto sums_of = [&](Index expert) { return Output{out->typed_data() + expert * height * width, width}; };
  for_groups(counts.typed_data(), num_experts, [&](Group group) {
    multiply(as_input(left, true).from(0, group.start), as_input(right, false).from(group.start, 0),
             sums_of(group.expert), height, group.count, width, false);
  });
  for (Index expert = 0; expert < num_experts; ++expert) {
    if (!counts.typed_data()[expert]) std::fill_n(sums_of(expert).data, height * width, 0.f);
  }
  return ffi::Error::Success();
}

ffi::Error grouped_packed_product(Matrix rows, ExpertWords words, ExpertWords scales, IndexList counts, int64_t bits,
                                  Result<Matrix> out) {
  if (ffi::Error error = check_packed(rows, words, scales, bits, *out); error.failure()) return error;
  const Index num_experts = size_of(words, 0), num_inputs = size_of(rows, 1), num_outputs = size_of(*out, 1);
  const Index total = grouped_rows(counts, num_experts, size_of(rows, 0));
  REQUIRE(total >= 0);
  for_groups(counts.typed_data(), num_experts, [&](Group group) {
    const auto own = [&](const ExpertWords& all) {
      return all.typed_data() + group.expert * (all.element_count() / num_experts);
    };
    packed_kernel(bits)({rows.typed_data() + group.start * num_inputs, own(words), own(scales),
                         out->typed_data() + group.start * num_outputs, group.count, num_inputs, num_outputs});
  });
  zero_from(*out, total);
  return ffi::Error::Success();
}

// A row of `spans` has a sequence's first token, its number of tokens, the state that it reads, and that it writes.
ffi::Error delta_step(Heads query, Heads key, Heads value, Matrix log_decay, Matrix strength, States old_states,
                      IndexTable spans, Result<Heads> out, Result<States> states) {
  const Index num_tokens = size_of(query, 0), num_heads = size_of(query, 1), num_states = size_of(*states, 0);
  const Index key_dim = size_of(query, 2), value_dim = size_of(value, 2), num_spans = size_of(spans, 0);
  REQUIRE(same_shape(query, key) && has_shape(value, {num_tokens, num_heads, value_dim}) && same_shape(value, *out));
  REQUIRE(has_shape(log_decay, {num_tokens, num_heads}) && same_shape(log_decay, strength) && size_of(spans, 1) == 4);
  REQUIRE(in_place(old_states, *states) && has_shape(*states, {num_states, num_heads, key_dim, value_dim}));
  const Strided<const int32_t> table{spans.typed_data(), 4};
  for (Index span = 0; span < num_spans; ++span) {
    const Index first = table(span, 0), count = table(span, 1), read = table(span, 2), written = table(span, 3);
    REQUIRE(count >= 0 && first >= 0 && first + count <= num_tokens);
    REQUIRE(!count || (read < num_states && written >= 0 && written < num_states));
  }
  std::fill_n(out->typed_data(), out->element_count(), 0.f);
  in_parallel(num_spans * num_heads, [&](Index task) {
    const Index span = task / num_heads, head = task % num_heads, first = table(span, 0);
    const auto state = [&](Index index) {
      return index < 0 ? nullptr : states->typed_data() + (index * num_heads + head) * key_dim * value_dim;
    };
    for (Index token = first; token < first + table(span, 1); ++token) {
      const Index at = token * num_heads + head;
      DeltaHead{key_dim, value_dim}.step(query.typed_data() + at * key_dim, key.typed_data() + at * key_dim,
                                         value.typed_data() + at * value_dim, log_decay.typed_data()[at],
                                         strength.typed_data()[at], state(table(span, token == first ? 2 : 3)),
                                         state(table(span, 3)), out->typed_data() + at * value_dim);
    }
  });
  return ffi::Error::Success();
}

// Checks what both passes take, and calls `pass` with it.
template <class Pass>
ffi::Error with_taps(Matrix x, Matrix taps, IndexList reaches, const Pass& pass) {
  const Index num_tokens = size_of(x, 0), num_taps = size_of(taps, 0), width = size_of(x, 1);
  REQUIRE(size_of(taps, 1) == width && has_shape(reaches, {num_tokens}));
  for (Index token = 0; token < num_tokens; ++token) {
    const Index reach = reaches.typed_data()[token];
    REQUIRE(reach >= 0 && reach <= token && reach < num_taps);
  }
  pass(TapsCall{as_input(x, false), as_input(taps, false), reaches.typed_data(), num_tokens, num_taps, width});
  return ffi::Error::Success();
}

ffi::Error taps(Matrix x, Matrix weights, IndexList reaches, Result<Matrix> out) {
  REQUIRE(same_shape(x, *out));
  return with_taps(x, weights, reaches, [&](const TapsCall& call) { call.forward({out->typed_data(), call.width}); });
}

ffi::Error taps_gradients(Matrix x, Matrix weights, IndexList reaches, Matrix d_out, Result<Matrix> d_x,
                          Result<Matrix> d_weights) {
  REQUIRE(same_shape(x, d_out) && same_shape(x, *d_x) && same_shape(weights, *d_weights));
  return with_taps(x, weights, reaches, [&](const TapsCall& call) {
    call.backward(as_input(d_out, false), {d_x->typed_data(), call.width}, {d_weights->typed_data(), call.width});
  });
}

// One head of one sequence, with a row for each token.
Output head_of(const BatchedHeads& all, Index task) {
  const Index seq = size_of(all, 1), num_heads = size_of(all, 2), dim = size_of(all, 3);
  return {all.typed_data() + (task / num_heads * seq * num_heads + task % num_heads) * dim, num_heads * dim};
}

// Checks what both passes take, and calls `pass(sequence, task)` on each head.
template <class Pass>
ffi::Error for_delta_heads(BatchedHeads query, BatchedHeads key, BatchedHeads value, BatchedHeads log_decay,
                           BatchedHeads strength, const Pass& pass) {
  const Index batch = size_of(query, 0), seq = size_of(query, 1), num_heads = size_of(query, 2);
  REQUIRE(same_shape(query, key) && has_shape(value, {batch, seq, num_heads, size_of(value, 3)}));
  REQUIRE(has_shape(log_decay, {batch, seq, num_heads, 1}) && same_shape(log_decay, strength));
  REQUIRE(query.element_count() > 0 && value.element_count() > 0);
  in_parallel(batch * num_heads, [&](Index task) {
    const DeltaSequence::Inputs inputs{head_of(query, task), head_of(key, task), head_of(value, task),
                                       head_of(log_decay, task), head_of(strength, task)};
    pass(DeltaSequence(inputs, seq, size_of(query, 3), size_of(value, 3)), task);
  });
  return ffi::Error::Success();
}

ffi::Error delta_sequences(BatchedHeads query, BatchedHeads key, BatchedHeads value, BatchedHeads log_decay,
                           BatchedHeads strength, Result<BatchedHeads> out) {
  REQUIRE(same_shape(value, *out));
  return for_delta_heads(query, key, value, log_decay, strength,
                         [&](const DeltaSequence& sequence, Index task) { sequence.forward(head_of(*out, task)); });
}

ffi::Error delta_gradients(BatchedHeads query, BatchedHeads key, BatchedHeads value, BatchedHeads log_decay,
                           BatchedHeads strength, BatchedHeads d_out, Result<BatchedHeads> d_query,
                           Result<BatchedHeads> d_key, Result<BatchedHeads> d_value, Result<BatchedHeads> d_log_decay,
                           Result<BatchedHeads> d_strength) {
  REQUIRE(same_shape(value, d_out) && same_shape(value, *d_value));
  REQUIRE(same_shape(query, *d_query) && same_shape(query, *d_key));
  REQUIRE(same_shape(log_decay, *d_log_decay) && same_shape(log_decay, *d_strength));
  return for_delta_heads(query, key, value, log_decay, strength, [&](const DeltaSequence& sequence, Index task) {
    sequence.backward(head_of(d_out, task), {head_of(*d_query, task), head_of(*d_key, task), head_of(*d_value, task),
                                             head_of(*d_log_decay, task), head_of(*d_strength, task)});
  });
}

// An array that nobody has written to, and that so takes neither time nor memory until somebody does.
ffi::Error allocate(Result<Any>) { return ffi::Error::Success(); }

ffi::Error check_pages(const PagedStep& step, Index num_slots, Index num_pages) {
  for (Index token = 0; token < step.num_tokens; ++token) {
    const Index slot = step.slots[token], position = step.positions[token];
    if (slot < 0) continue;
    REQUIRE(slot < num_slots && position >= 0 && position / kPageTokens < step.table.row_stride);
    for (Index index = step.first_seen(token) / kPageTokens; index <= position / kPageTokens; ++index) {
      const Index page = step.table(slot, index);
      REQUIRE(page >= 0 && page < num_pages);
    }
  }
  return ffi::Error::Success();
}

ffi::Error paged_attention(Heads query, Heads key, Heads value, Any old_keys, Any old_values, IndexList positions,
                           IndexList slots, IndexTable table, Matrix bias, FloatList sinks, int64_t window, float soft_cap,
                           Result<Heads> out, Result<Any> keys, Result<Any> values) {
  const Index num_tokens = size_of(query, 0), num_heads = size_of(query, 1), dim = size_of(query, 2);
  const Index num_kv_heads = size_of(key, 1), padded_dim = round_up(dim, kPageTokens);
  REQUIRE(num_heads > 0 && num_kv_heads > 0 && num_heads % num_kv_heads == 0 && window >= 0);
  const bool writes = key.element_count(), has_sinks = sinks.element_count();
  REQUIRE(has_shape(key, {writes * num_tokens, num_kv_heads, dim}) && same_shape(key, value));
  REQUIRE(same_shape(query, *out) && has_shape(sinks, {has_sinks * num_heads}));
  REQUIRE(has_shape(positions, {num_tokens}) && has_shape(slots, {num_tokens}) && size_of(bias, 0) == num_heads);
  REQUIRE(in_place(old_keys, *keys) && in_place(old_values, *values));
  const Index num_pages = keys->dimensions().size() ? size_of(*keys, 0) : 0;
  REQUIRE(has_shape(*keys, {num_pages, num_kv_heads, padded_dim, kPageTokens}));
  REQUIRE(has_shape(*values, {num_pages, num_kv_heads, kPageTokens, padded_dim}));
  const ffi::DataType type = keys->element_type();
  REQUIRE((type == ffi::F32 || type == ffi::BF16) && values->element_type() == type);

  const PagedStep step{query.typed_data(),
                       writes ? key.typed_data() : nullptr,
                       value.typed_data(),
                       has_sinks ? sinks.typed_data() : nullptr,
                       positions.typed_data(),
                       slots.typed_data(),
                       {table.typed_data(), size_of(table, 1)},
                       as_input(bias, false),
                       out->typed_data(),
                       num_tokens,
                       num_heads,
                       num_kv_heads,
                       dim,
                       size_of(bias, 1),
                       window,
                       soft_cap};
  if (ffi::Error error = check_pages(step, size_of(table, 0), num_pages); error.failure()) return error;
  if (type == ffi::F32) {
    PagedAttention(step, (float*)keys->untyped_data(), (float*)values->untyped_data()).run();
  } else {
    PagedAttention(step, (uint16_t*)keys->untyped_data(), (uint16_t*)values->untyped_data()).run();
  }
  return ffi::Error::Success();
}

// Checks what both passes take, and calls `pass` on each head.
template <class Pass>
ffi::Error for_heads(BatchedHeads query, BatchedHeads key, BatchedHeads value, IndexTable first_keys, Heads log_sums,
                     float soft_cap, bool causal, const Pass& pass) {
  const Index batch = size_of(query, 0), seq = size_of(query, 1), num_heads = size_of(query, 2);
  const Index dim = size_of(query, 3), num_kv_heads = size_of(key, 2);
  REQUIRE(num_kv_heads > 0 && num_heads % num_kv_heads == 0);
  REQUIRE(has_shape(key, {batch, seq, num_kv_heads, dim}) && same_shape(key, value));
  REQUIRE(has_shape(first_keys, {batch, seq}) && has_shape(log_sums, {batch, num_heads, seq}));
  for (Index token = 0; token < batch * seq; ++token) {
    const Index first_key = first_keys.typed_data()[token];
    REQUIRE(first_key >= 0 && first_key <= token % seq);
  }
  const AttentionCall call{query.typed_data(),
                           key.typed_data(),
                           value.typed_data(),
                           first_keys.typed_data(),
                           batch,
                           seq,
                           num_heads,
                           num_kv_heads,
                           dim,
                           soft_cap,
                           causal};
  in_parallel(batch * num_heads, [&](Index index) { pass(AttentionHead(call, index)); });
  return ffi::Error::Success();
}

ffi::Error attention(BatchedHeads query, BatchedHeads key, BatchedHeads value, IndexTable first_keys, float soft_cap,
                     bool causal, Result<BatchedHeads> out, Result<Heads> log_sums) {
  REQUIRE(same_shape(query, *out));
  return for_heads(query, key, value, first_keys, *log_sums, soft_cap, causal,
                   [&](const AttentionHead& head) { head.forward(out->typed_data(), log_sums->typed_data()); });
}

ffi::Error attention_gradients(BatchedHeads query, BatchedHeads key, BatchedHeads value, IndexTable first_keys,
                               BatchedHeads out, Heads log_sums, BatchedHeads d_out, float soft_cap, bool causal,
                               Result<BatchedHeads> d_query, Result<BatchedHeads> d_key, Result<BatchedHeads> d_value) {
  for (const BatchedHeads& each : {out, d_out, *d_query, *d_key, *d_value}) REQUIRE(same_shape(query, each));
  return for_heads(query, key, value, first_keys, log_sums, soft_cap, causal, [&](const AttentionHead& head) {
    head.backward(out.typed_data(), log_sums.typed_data(), d_out.typed_data(), d_query->typed_data(),
                  d_key->typed_data(), d_value->typed_data());
  });
}

Images<const float> as_images(const Grid& grid) {
  return {grid.typed_data(), size_of(grid, 0), size_of(grid, 1), size_of(grid, 3)};
}

ffi::Error check_convolution(const Grid& x, const Taps& kernel, const Grid& out) {
  const Index batch = size_of(x, 0), side = size_of(x, 1), num_inputs = size_of(x, 3), num_outputs = size_of(out, 3);
  REQUIRE(x.element_count() > 0 && num_outputs > 0 && side % 2 == 0 && size_of(x, 2) == side);
  REQUIRE(has_shape(out, {batch, side, side, num_outputs}) && has_shape(kernel, {3, 3, num_inputs, num_outputs}));
  return ffi::Error::Success();
}

// `backward` takes the output's gradient, and gives the input's.
ffi::Error convolution(Grid x, Taps kernel, Matrix bias, bool backward, Result<Grid> out) {
  ffi::Error error = backward ? check_convolution(*out, kernel, x) : check_convolution(x, kernel, *out);
  if (error.failure()) return error;
  const Images<float> result{out->typed_data(), size_of(x, 0), size_of(x, 1), size_of(*out, 3)};
  REQUIRE(has_shape(bias, {result.batch, result.width}));
  convolve(as_images(x), kernel.typed_data(), bias.typed_data(), backward, result);
  return ffi::Error::Success();
}

ffi::Error convolution_gradient(Grid x, Grid d_out, Result<Taps> d_kernel) {
  if (ffi::Error error = check_convolution(x, *d_kernel, d_out); error.failure()) return error;
  kernel_gradient(as_images(x), as_images(d_out), d_kernel->typed_data());
  return ffi::Error::Success();
}

// Checks what both passes take, and calls `pass(norm, its image's place in x, and in gain)` on each image.
template <class Pass>
ffi::Error for_images(Places x, Matrix gain, Matrix offset, Index num_groups, float epsilon, bool silu,
                      const Pass& pass) {
  const Index batch = size_of(x, 0), num_places = size_of(x, 1), width = size_of(x, 2);
  REQUIRE(x.element_count() > 0 && num_groups > 0 && width % num_groups == 0);
  REQUIRE(has_shape(gain, {batch, width}) && same_shape(gain, offset));
  in_parallel(batch, [&](Index image) {
    const Index at = image * num_places * width, row = image * width;
    const float *own_gain = gain.typed_data() + row, *own_offset = offset.typed_data() + row;
    pass(GroupNorm{num_places, width, num_groups, epsilon, silu, x.typed_data() + at, own_gain, own_offset}, at, row);
  });
  return ffi::Error::Success();
}

ffi::Error group_norm(Places x, Matrix gain, Matrix offset, int64_t num_groups, float epsilon, bool silu,
                      Result<Places> out) {
  REQUIRE(same_shape(x, *out));
  return for_images(x, gain, offset, num_groups, epsilon, silu,
                    [&](const GroupNorm& norm, Index at, Index) { norm.forward(out->typed_data() + at); });
}

ffi::Error group_norm_gradients(Places x, Matrix gain, Matrix offset, Places d_out, int64_t num_groups, float epsilon,
                                bool silu, Result<Places> d_x, Result<Matrix> d_gain, Result<Matrix> d_offset) {
  REQUIRE(same_shape(x, d_out) && same_shape(x, *d_x) && same_shape(gain, *d_gain) && same_shape(gain, *d_offset));
  return for_images(x, gain, offset, num_groups, epsilon, silu, [&](const GroupNorm& norm, Index at, Index row) {
    norm.backward(d_out.typed_data() + at, d_x->typed_data() + at, d_gain->typed_data() + row,
                  d_offset->typed_data() + row);
  });
}

}  // namespace

EXPORT void meshwright_start(int num_threads) { Threads::shared().start(num_threads); }
EXPORT int meshwright_panel_width() { return kPanel; }

// clang-format off
HANDLER(matmul,
        .Arg<Matrix>().Arg<Matrix>()
        .Attr<bool>("left_transposed").Attr<bool>("right_transposed")
        .Ret<Matrix>())
HANDLER(add_outer_products,
        .Arg<Matrix>().Arg<Matrix>().Arg<Matrix>()
        .Ret<Matrix>())
HANDLER(cross_entropy,
        .Arg<Matrix>().Arg<IndexList>().Arg<FloatList>()
        .Attr<int64_t>("vocab_size").Attr<float>("soft_cap").Attr<float>("z_weight").Attr<bool>("below_top")
        .Ret<Matrix>().Ret<FloatList>().Ret<FloatList>())
HANDLER(adam,
        .Arg<AnyFloats>().Arg<AnyFloats>().Arg<AnyFloats>().Arg<AnyFloats>().Arg<FloatList>()
        .Ret<AnyFloats>().Ret<AnyFloats>().Ret<AnyFloats>())
HANDLER(packed_product,
        .Arg<Matrix>().Arg<PackedWords>().Arg<PackedWords>()
        .Attr<int64_t>("bits")
        .Ret<Matrix>())
HANDLER(grouped_product,
        .Arg<Matrix>().Arg<Matrices>().Arg<IndexList>()
        .Attr<bool>("transposed")
        .Ret<Matrix>())
HANDLER(grouped_outer_products,
        .Arg<Matrix>().Arg<Matrix>().Arg<IndexList>()
        .Ret<Matrices>())
HANDLER(grouped_packed_product,
        .Arg<Matrix>().Arg<ExpertWords>().Arg<ExpertWords>().Arg<IndexList>()
        .Attr<int64_t>("bits")
        .Ret<Matrix>())
HANDLER(delta_step,
        .Arg<Heads>().Arg<Heads>().Arg<Heads>().Arg<Matrix>().Arg<Matrix>().Arg<States>().Arg<IndexTable>()
        .Ret<Heads>().Ret<States>())
HANDLER(delta_sequences,
        .Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>()
        .Ret<BatchedHeads>())
HANDLER(delta_gradients,
        .Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>()
        .Arg<BatchedHeads>()
        .Ret<BatchedHeads>().Ret<BatchedHeads>().Ret<BatchedHeads>().Ret<BatchedHeads>().Ret<BatchedHeads>())
HANDLER(add_low_rank,
        .Arg<Matrix>().Arg<Matrix>().Arg<Matrix>().Arg<Matrix>().Arg<IndexTable>()
        .Ret<Matrix>())
HANDLER(taps,
        .Arg<Matrix>().Arg<Matrix>().Arg<IndexList>()
        .Ret<Matrix>())
HANDLER(taps_gradients,
        .Arg<Matrix>().Arg<Matrix>().Arg<IndexList>().Arg<Matrix>()
        .Ret<Matrix>().Ret<Matrix>())
HANDLER(allocate, .Ret<Any>())
HANDLER(paged_attention,
        .Arg<Heads>().Arg<Heads>().Arg<Heads>().Arg<Any>().Arg<Any>()
        .Arg<IndexList>().Arg<IndexList>().Arg<IndexTable>().Arg<Matrix>().Arg<FloatList>()
        .Attr<int64_t>("window").Attr<float>("soft_cap")
        .Ret<Heads>().Ret<Any>().Ret<Any>())
HANDLER(attention,
        .Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<IndexTable>()
        .Attr<float>("soft_cap").Attr<bool>("causal")
        .Ret<BatchedHeads>().Ret<Heads>())
HANDLER(attention_gradients,
        .Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<BatchedHeads>().Arg<IndexTable>()
        .Arg<BatchedHeads>().Arg<Heads>().Arg<BatchedHeads>()
        .Attr<float>("soft_cap").Attr<bool>("causal")
        .Ret<BatchedHeads>().Ret<BatchedHeads>().Ret<BatchedHeads>())
HANDLER(convolution,
        .Arg<Grid>().Arg<Taps>().Arg<Matrix>()
        .Attr<bool>("backward")
        .Ret<Grid>())
HANDLER(convolution_gradient,
        .Arg<Grid>().Arg<Grid>()
        .Ret<Taps>())
HANDLER(group_norm,
        .Arg<Places>().Arg<Matrix>().Arg<Matrix>()
        .Attr<int64_t>("num_groups").Attr<float>("epsilon").Attr<bool>("silu")
        .Ret<Places>())
HANDLER(group_norm_gradients,
        .Arg<Places>().Arg<Matrix>().Arg<Matrix>().Arg<Places>()
        .Attr<int64_t>("num_groups").Attr<float>("epsilon").Attr<bool>("silu")
        .Ret<Places>().Ret<Matrix>().Ret<Matrix>())
// clang-format on

}  // namespace meshwright
