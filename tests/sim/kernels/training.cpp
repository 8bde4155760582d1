// The contracts of the Triton kernels of training: the chunked delta rule, attention over a trie, and grouped matmuls.
// They share a file because libtorch's headers take long to compile. Each rounds what its kernel gives a tensor core.
#include <ATen/ATen.h>

#include "contract.h"

namespace sim {
namespace {

using at::Tensor;

// A matrix on the device whose rows hold `heads` parts of `width` elements.
template <class T>
struct Rows {
  const Launch& launch;
  T* data;
  int64_t heads, width, stride;

  Rows(const Launch& launch, T* data, int64_t heads, int64_t width, int64_t stride = 0)
      : launch(launch), data(data), heads(heads), width(width), stride(stride ? stride : heads * width) {}

  // Returns the rows `first..end` in fp32, with the shape [heads, rows, width].
  Tensor read(int64_t first, int64_t end) const { return view(first, end, true, false).to(at::kFloat, false, true); }

  void write(int64_t first, const Tensor& values) const {
    count_store(values.numel() * sizeof(T));
    view(first, first + values.size(1), false, true).copy_(values);
  }

  Tensor view(int64_t first, int64_t end, bool reads, bool writes) const {
    constexpr int64_t kBytes = sizeof(T);
    void* host = launch.bind({data + first * stride, end - first, heads * width * kBytes, stride * kBytes, kBytes, reads, writes});
    if (host == nullptr) fatal("a Triton kernel follows a null pointer");
    return at::from_blob(host, {heads, end - first, width}, {width, stride, 1}, c10::CppTypeToScalarType<T>::value);
  }
};

Tensor rounded(const Tensor& values) { return values.to(at::kBFloat16).to(at::kFloat); }
Tensor row_sums(const Tensor& values) { return values.sum(2, true); }

// The delta rule. src/ops/device/triton/kernels/delta_rule.py has the formulas.

constexpr int kChunk = 64, kRunColumns = 32, kRunFields = 8, kWidestKey = 128;

// What `chunk_factors` stores for a chunk, each of shape [heads, tokens, 1], and the products of its decays.
struct Factors {
  Tensor beta, query_scale, key_scale, from_start, to_end, last, between;

  explicit Factors(const Tensor& all) : beta(all.narrow(2, 1, 1)), query_scale(all.narrow(2, 2, 1)), key_scale(all.narrow(2, 3, 1)) {
    const Tensor log_decay = all.narrow(2, 0, 1), at_end = log_decay.narrow(1, -1, 1);
    from_start = log_decay.exp(), to_end = (at_end - log_decay).exp(), last = at_end.exp();
    between = (log_decay - log_decay.mT()).clamp_max(0).exp().tril();
  }
};

struct RuleShape {
  const Launch& launch;
  int64_t heads, group, key_dim, value_dim, stride;

  RuleShape(const Launch& launch, int heads, int row_vectors, int key_vectors, int value_vectors, int group)
      : launch(launch), heads(heads), group(group), key_dim(8 * key_vectors), value_dim(8 * value_vectors), stride(8 * row_vectors) {
    if (key_dim > kWidestKey || heads % group != 0) fatal("the delta rule's kernels miss some keys");
  }

  Rows<bf16> key_rows(bf16* data) const { return {launch, data, heads / group, key_dim, stride}; }
  Rows<bf16> value_rows(bf16* data) const { return {launch, data, heads, value_dim, stride}; }
  Rows<bf16> outputs(bf16* data) const { return {launch, data, heads, value_dim}; }
  Rows<float> gates(float* data) const { return {launch, data, heads, 1}; }
  Tensor keys(bf16* data, int first, int end) const { return key_rows(data).read(first, end).repeat_interleave(group, 0); }
  Factors factors(float* data, int first, int end) const { return Factors(Rows(launch, data, heads, 4).read(first, end)); }

  // Returns one of the `count` square matrices that each head has for a chunk.
  Tensor square(bf16* data, int first, int end, int count = 1) const {
    return Rows(launch, data, heads, count * kChunk).read(first, end).unflatten(2, {count, kChunk}).narrow(3, 0, end - first).permute({2, 0, 1, 3});
  }

  template <class T>
  Tensor state(T* data, int64_t index) const {
    return Rows(launch, data, heads, key_dim * value_dim).read(index, index + 1).view({heads, key_dim, value_dim});
  }

  template <class T>
  void write_state(T* data, int64_t index, const Tensor& state) const {
    Rows(launch, data, 1, value_dim).write(index * heads * key_dim, state.reshape({1, -1, value_dim}));
  }

  template <class Visit>
  void each_chunk(int* chunks, Visit visit) const {
    const int* table = launch.read(chunks, 2 * launch.grid.x);
    for (unsigned chunk = 0; chunk < launch.grid.x; chunk++, table += 2) {
      if (table[0] >= table[1] || table[1] - table[0] > kChunk) fatal("a chunk of the delta rule is empty or too long");
      visit(chunk, table[0], table[1]);
    }
  }
};

Tensor padded(const Tensor& square) { return at::constant_pad_nd(square, {0, kChunk - square.size(2)}); }
Tensor inverse_norms(const Tensor& rows) { return (row_sums(rows * rows) + 1e-6).rsqrt(); }

void chunk_factors(const Launch& launch, bf16* query, bf16* key, float* log_decays, float* betas, int* chunks, float* factors,
                   bf16* inverses, int row_vectors, int key_vectors, int group, int erases) {
  const RuleShape shape(launch, launch.grid.y, row_vectors, key_vectors, 1, group);
  shape.each_chunk(chunks, [&](int, int first, int end) {
    const Tensor log_decay = shape.gates(log_decays).read(first, end).cumsum(1), beta = shape.gates(betas).read(first, end);
    const Tensor keys = erases ? shape.keys(key, first, end) : Tensor(), ones = at::ones_like(beta);
    const Tensor query_scale = erases ? inverse_norms(shape.keys(query, first, end)) / std::sqrt(shape.key_dim) : ones;
    const Tensor all = at::cat({log_decay, beta, query_scale, erases ? inverse_norms(keys) : ones}, 2);
    Rows(launch, factors, shape.heads, 4).write(first, all);
    if (!erases) return;
    const Factors own(all);
    const Tensor system = keys.matmul(keys.mT()) * beta * own.key_scale * own.key_scale.mT() * own.between;
    const Tensor inverse = at::linalg_solve_triangular(system, at::eye(end - first), false, true, true);
    Rows(launch, inverses, shape.heads, kChunk).write(first, padded(inverse));
  });
}

void chunk_states(const Launch& launch, bf16* key, bf16* value, float* factors, bf16* inverses, int* runs, bf16* written,
                  bf16* states, float* run_states, int first_run, int row_vectors, int key_vectors, int value_vectors, int group) {
  const RuleShape shape(launch, launch.grid.y / ceil_div(8 * value_vectors, kRunColumns), row_vectors, key_vectors, value_vectors, group);
  // The runs of one launch are concurrent, so none may need another's result. Going backwards shows that.
  for (int index = launch.grid.x; index-- > 0;) {
    const int* run = launch.read(runs + (first_run + index) * kRunFields, kRunFields);
    Tensor state = run[3] >= 0 ? shape.state(run_states, run[3]) : at::zeros({shape.heads, shape.key_dim, shape.value_dim});
    for (int first = run[0], chunk = run[2]; first < run[1]; first += kChunk, chunk++) {
      const int end = std::min(run[1], first + kChunk);
      const Factors own = shape.factors(factors, first, end);
      const Tensor keys = shape.keys(key, first, end);
      Tensor values = shape.value_rows(value).read(first, end);
      if (launch.variant) values = values - keys.matmul(rounded(state)) * own.key_scale * own.from_start;
      values = launch.variant ? shape.square(inverses, first, end)[0].matmul(rounded(values * own.beta)) : values * own.beta;
      shape.outputs(written).write(first, values);
      shape.write_state(states, chunk, state);
      state = state * own.last + keys.mT().matmul(rounded(values * own.key_scale * own.to_end));
    }
    if (run[4] >= 0) shape.write_state(run_states, run[4], state);
  }
}

void chunk_outputs(const Launch& launch, bf16* query, bf16* key, bf16* rows, float* factors, bf16* states, int* chunks,
                   bf16* output, int row_vectors, int key_vectors, int value_vectors, int group) {
  const RuleShape shape(launch, launch.grid.y, row_vectors, key_vectors, value_vectors, group);
  shape.each_chunk(chunks, [&](int chunk, int first, int end) {
    const Factors own = shape.factors(factors, first, end);
    const Tensor queries = shape.keys(query, first, end) * own.query_scale, tile = shape.outputs(rows).read(first, end);
    const Tensor scores = rounded(queries.matmul((shape.keys(key, first, end) * own.key_scale).mT()) * own.between);
    if (launch.variant) return shape.outputs(output).write(first, scores.mT().matmul(tile));
    shape.outputs(output).write(first, scores.matmul(tile) + queries.matmul(shape.state(states, chunk)) * own.from_start);
  });
}

void chunk_states_backward(const Launch& launch, bf16* query, bf16* key, float* factors, bf16* inverses, bf16* grad_output,
                           bf16* grad_written, int* runs, bf16* grad_solved, bf16* grad_states, float* grad_run_states,
                           int first_run, int row_vectors, int key_vectors, int value_vectors, int group) {
  const RuleShape shape(launch, launch.grid.y / ceil_div(8 * value_vectors, kRunColumns), row_vectors, key_vectors, value_vectors, group);
  for (unsigned index = 0; index < launch.grid.x; index++) {
    const int* run = launch.read(runs + (first_run + index) * kRunFields, kRunFields);
    Tensor gradient = at::zeros({shape.heads, shape.key_dim, shape.value_dim});
    for (int child = run[6]; child < run[7]; child++) gradient += shape.state(grad_run_states, child);
    for (int chunk = ceil_div(run[1] - run[0], kChunk); chunk-- > 0;) {
      const int first = run[0] + chunk * kChunk, end = std::min(run[1], first + kChunk);
      const Factors own = shape.factors(factors, first, end);
      const Tensor keys = shape.keys(key, first, end);
      Tensor solved = keys.matmul(rounded(gradient)) * own.key_scale * own.to_end + shape.outputs(grad_written).read(first, end);
      if (launch.variant) solved = shape.square(inverses, first, end)[0].mT().matmul(rounded(solved));
      shape.outputs(grad_solved).write(first, solved);
      shape.write_state(grad_states, run[2] + chunk, gradient);
      const Tensor read = rounded(shape.outputs(grad_output).read(first, end) * own.query_scale * own.from_start);
      gradient = gradient * own.last + shape.keys(query, first, end).mT().matmul(read);
      if (launch.variant) gradient -= keys.mT().matmul(rounded(solved * own.beta * own.key_scale * own.from_start));
    }
    if (run[5] >= 0) shape.write_state(grad_run_states, run[5], gradient);
  }
}

void chunk_value_gradients(const Launch& launch, bf16* query, bf16* key, bf16* value, float* factors, bf16* written, bf16* states,
                           bf16* grad_output, bf16* grad_solved, bf16* grad_states, int* chunks, bf16* grad_value,
                           bf16* grad_products, float* grad_log_decays, float* grad_betas, int row_vectors, int key_vectors,
                           int value_vectors, int group) {
  const RuleShape shape(launch, launch.grid.y, row_vectors, key_vectors, value_vectors, group);
  shape.each_chunk(chunks, [&](int chunk, int first, int end) {
    const Factors own = shape.factors(factors, first, end);
    const Tensor queries = shape.keys(query, first, end), keys = shape.keys(key, first, end);
    const Tensor state = shape.state(states, chunk), of_state = shape.state(grad_states, chunk);
    const Tensor values = shape.outputs(written).read(first, end), of_output = shape.outputs(grad_output).read(first, end);
    const Tensor solved = shape.outputs(grad_solved).read(first, end);
    shape.value_rows(grad_value).write(first, solved * own.beta);

    const double erases = launch.variant;
    const Tensor remaining = row_sums(keys.matmul(of_state) * values) * own.key_scale * own.to_end;
    const Tensor erased = row_sums(keys.matmul(state) * solved) * own.key_scale * own.from_start * erases;
    const Tensor of_scores = of_output.matmul(values.mT()) * own.between * own.query_scale * own.key_scale.mT();
    const Tensor of_system = (solved.matmul(values.mT()) * own.between * own.key_scale * own.key_scale.mT()).tril(-1) * -erases;
    const Tensor along = of_system * keys.matmul(keys.mT());
    const Tensor of_between = of_scores * queries.matmul(keys.mT()) + along * own.beta;
    const Tensor of_decay = row_sums(queries.matmul(state) * of_output) * own.query_scale * own.from_start - remaining -
                            own.beta * erased + row_sums(of_between - of_between.mT());
    const Tensor of_last = remaining.sum(1, true) + own.last * row_sums(state * of_state).sum(1, true);
    Rows(launch, grad_products, shape.heads, 2 * kChunk).write(first, at::cat({padded(of_scores), padded(of_system * own.beta)}, 2));
    shape.gates(grad_log_decays).write(first, of_decay.flip(1).cumsum(1).flip(1) + of_last);
    shape.gates(grad_betas).write(first, row_sums(shape.value_rows(value).read(first, end) * solved) - erased + row_sums(along));
  });
}

void chunk_key_gradients(const Launch& launch, bf16* query, bf16* key, float* factors, bf16* written, bf16* states,
                         bf16* grad_output, bf16* grad_solved, bf16* grad_states, bf16* grad_products, int* chunks,
                         bf16* grad_query, bf16* grad_key, int row_vectors, int key_vectors, int value_vectors, int group) {
  const RuleShape shape(launch, launch.grid.y * group, row_vectors, key_vectors, value_vectors, group);
  const auto by_key_head = [&](const Tensor& by_value_head) { return by_value_head.unflatten(0, {-1, group}).sum(1); };
  shape.each_chunk(chunks, [&](int chunk, int first, int end) {
    const Factors own = shape.factors(factors, first, end);
    const Tensor queries = shape.key_rows(query).read(first, end), keys = shape.key_rows(key).read(first, end);
    const Tensor products = shape.square(grad_products, first, end, 2), state = shape.state(states, chunk);
    const Tensor of_scores = rounded(by_key_head(products[0])), of_system = by_key_head(products[1]);
    const auto through = [&](bf16* rows, const Tensor& scale, const Tensor& state) {
      return by_key_head(rounded(shape.outputs(rows).read(first, end) * scale).matmul(state.mT()));
    };
    Tensor of_queries = of_scores.matmul(keys) + through(grad_output, own.query_scale * own.from_start, state);
    Tensor of_keys = of_scores.mT().matmul(queries) + through(written, own.key_scale * own.to_end, shape.state(grad_states, chunk));
    if (launch.variant) {
      of_keys += rounded(of_system + of_system.mT()).matmul(keys) - through(grad_solved, own.beta * own.key_scale * own.from_start, state);
      of_queries -= queries * inverse_norms(queries).square() * row_sums(of_queries * queries);
      of_keys -= keys * inverse_norms(keys).square() * row_sums(of_keys * keys);
    }
    shape.key_rows(grad_query).write(first, of_queries);
    shape.key_rows(grad_key).write(first, of_keys);
  });
}

// Attention. src/ops/device/triton/kernels/trie_attention.py describes the blocks and the spans.

#define ATTENTION_INPUTS bf16 *query, bf16 *keys, bf16 *values, uint8_t *selection, int *blocks, int *spans
#define ATTENTION_SETTINGS int group, int head_vectors, int window, int selection_width, int selection_step, float scale, float soft_cap
#define ATTENTION_OF(heads) \
  Attention{launch, query, keys, values, selection, blocks, spans, heads, group, 8 * head_vectors, window, selection_width, selection_step, scale, soft_cap}

// The scores of some consecutive queries for some consecutive keys, by query head.
struct Tile {
  int first_query, end_query;
  Tensor queries, keys, values, scores, slopes;
  int first_key;
};

struct Attention {
  const Launch& launch;
  bf16 *query, *keys, *values;
  uint8_t* selection;
  int *blocks, *spans;
  int64_t heads;
  int group, head_dim, window, selection_width, selection_step;
  float scale, soft_cap;

  Rows<bf16> query_rows(bf16* data) const { return {launch, data, heads, head_dim}; }
  Rows<bf16> key_rows(bf16* data) const { return {launch, data, heads / group, head_dim}; }
  Rows<float> sums(float* data) const { return {launch, data, heads, 1}; }

  // Calls `visit` with each block's rows and tiles. `side` is 0 for blocks of queries, and 2 for blocks of keys.
  template <class Visit>
  void each_block(int side, Visit visit) const {
    if (head_dim > launch.variant) fatal("attention's kernels miss some columns");
    for (unsigned index = 0; index < launch.grid.x; index++) {
      const int* block = launch.read(blocks + 4 * index, 4);
      std::vector<Tile> tiles;
      for (int at = block[2]; at < block[3]; at++) {
        int span[6];
        std::copy_n(launch.read(spans + 6 * at, 6), 6, span);
        span[side] = side == 0 ? block[0] : std::max(span[side], block[0]);
        span[side + 1] = side == 0 ? block[1] : std::min(span[side + 1], block[1]);
        span[3] = std::min(span[3], span[1] + span[4] - span[5]);
        if (span[2] < span[3]) tiles.push_back(tile_of(span));
      }
      visit(block[0], block[1], tiles);
    }
  }

  Tile tile_of(const int (&span)[6]) const {
    const auto repeated = [&](bf16* data) { return key_rows(data).read(span[2], span[3]).repeat_interleave(group, 0); };
    Tile tile{span[0], span[1], query_rows(query).read(span[0], span[1]), repeated(keys), repeated(values), {}, {}, span[2]};
    tile.scores = tile.queries.matmul(tile.keys.mT()) * scale;
    tile.slopes = soft_cap > 0 ? (1 - (tile.scores / soft_cap).tanh().square()) * scale : at::full({1}, scale);
    if (soft_cap > 0) tile.scores = (tile.scores / soft_cap).tanh() * soft_cap;
    const Tensor mask = at::empty({span[1] - span[0], span[3] - span[2]});
    float* cell = mask.data_ptr<float>();
    for (int64_t row = span[0]; row < span[1]; row++) {
      const uint8_t* bits = selection_width > 0 ? launch.read(selection + row * selection_width, selection_width) : nullptr;
      for (int position = span[2] + span[5]; position < span[3] + span[5]; position++) {
        const int64_t distance = row + span[4] - position, bit = position / selection_step;
        bool is_seen = distance >= 0 && distance < window;
        if (is_seen && bits != nullptr && bit / 8 >= selection_width) fatal("attention's kernels leave a row of the selection");
        if (is_seen && bits != nullptr) is_seen = bits[bit / 8] >> bit % 8 & 1;
        *cell++ = is_seen ? 0 : -INFINITY;
      }
    }
    tile.scores += mask;
    return tile;
  }
};

void trie_attention(const Launch& launch, ATTENTION_INPUTS, float* sinks, bf16* output, float* log_sums, int has_sinks, ATTENTION_SETTINGS) {
  const Attention attention = ATTENTION_OF(launch.grid.y);
  const Tensor sink = has_sinks ? attention.sums(sinks).read(0, 1) : at::full({1}, -INFINITY);
  attention.each_block(0, [&](int first, int, const std::vector<Tile>& tiles) {
    Tensor log_sum = sink, result = at::zeros({1});
    for (const Tile& tile : tiles) log_sum = at::logaddexp(log_sum, tile.scores.logsumexp(2, true));
    for (const Tile& tile : tiles) result = result + rounded((tile.scores - log_sum).exp()).matmul(tile.values);
    attention.query_rows(output).write(first, result);
    attention.sums(log_sums).write(first, log_sum);
  });
}

void query_gradients(const Launch& launch, ATTENTION_INPUTS, bf16* output, float* log_sums, bf16* grad_output, bf16* grad_query,
                     float* projections, ATTENTION_SETTINGS) {
  const Attention attention = ATTENTION_OF(launch.grid.y);
  attention.each_block(0, [&](int first, int end, const std::vector<Tile>& tiles) {
    const Tensor of_output = attention.query_rows(grad_output).read(first, end), log_sum = attention.sums(log_sums).read(first, end);
    const Tensor projection = row_sums(of_output * attention.query_rows(output).read(first, end));
    Tensor result = at::zeros_like(of_output);
    for (const Tile& tile : tiles) {
      const Tensor of_weights = of_output.matmul(tile.values.mT()) - projection;
      result += rounded((tile.scores - log_sum).exp() * of_weights * tile.slopes).matmul(tile.keys);
    }
    attention.query_rows(grad_query).write(first, result);
    attention.sums(projections).write(first, projection);
  });
}

void key_gradients(const Launch& launch, ATTENTION_INPUTS, float* projections, float* log_sums, bf16* grad_output, bf16* grad_keys,
                   bf16* grad_values, ATTENTION_SETTINGS) {
  const Attention attention = ATTENTION_OF(launch.grid.y * group);
  attention.each_block(2, [&](int first, int end, const std::vector<Tile>& tiles) {
    const Tensor sums = at::zeros({2, attention.heads, end - first, attention.head_dim});
    for (const Tile& tile : tiles) {
      const Tensor of_output = attention.query_rows(grad_output).read(tile.first_query, tile.end_query);
      const Tensor weights = (tile.scores - attention.sums(log_sums).read(tile.first_query, tile.end_query)).exp();
      const Tensor of_weights = of_output.matmul(tile.values.mT()) - attention.sums(projections).read(tile.first_query, tile.end_query);
      const Tensor own = sums.narrow(2, tile.first_key - first, tile.keys.size(1));
      own[0] += rounded(weights * of_weights * tile.slopes).mT().matmul(tile.queries);
      own[1] += rounded(weights).mT().matmul(of_output);
    }
    const Tensor by_key_head = sums.unflatten(1, {-1, group}).sum(2);
    attention.key_rows(grad_keys).write(first, by_key_head[0]);
    attention.key_rows(grad_values).write(first, by_key_head[1]);
  });
}

// The matmuls of experts.

constexpr int kTile = 128, kMostExperts = 1024;

void grouped_matmul(const Launch& launch, bf16* rows, bf16* matrices, int* ends, bf16* output, int experts, int input_vectors,
                    int output_vectors, int matrix_vectors) {
  const int inputs = 8 * input_vectors, outputs = 8 * output_vectors, *all_ends = launch.read(ends, experts);
  unsigned tiles = 0;
  for (int expert = 0, start = 0; expert < experts; start = all_ends[expert++]) {
    if (start == all_ends[expert]) continue;
    tiles += ceil_div(all_ends[expert] - start, kTile) * ceil_div(outputs, kTile);
    const Rows matrix(launch, matrices + int64_t{8} * matrix_vectors * expert, 1, launch.variant ? inputs : outputs);
    const Tensor right = launch.variant ? matrix.read(0, outputs).mT() : matrix.read(0, inputs);
    Rows(launch, output, 1, outputs).write(start, Rows(launch, rows, 1, inputs).read(start, all_ends[expert]).matmul(right));
  }
  if (tiles > launch.grid.x || experts > kMostExperts) fatal("grouped_matmul misses some tiles");
}

void grouped_outer_products(const Launch& launch, bf16* left, bf16* right, int* ends, float* sums, int left_vectors,
                            int right_vectors, int matrix_vectors) {
  const int height = 8 * left_vectors, width = 8 * right_vectors, experts = launch.grid.y, *all_ends = launch.read(ends, experts);
  if (static_cast<int>(launch.grid.x) != ceil_div(height, kTile) * ceil_div(width, kTile)) fatal("grouped_outer_products has the wrong grid");
  for (int expert = 0, start = 0; expert < experts; start = all_ends[expert++]) {
    if (start == all_ends[expert]) continue;
    const Tensor of_left = Rows(launch, left, 1, height).read(start, all_ends[expert]);
    const Tensor product = of_left.mT().matmul(Rows(launch, right, 1, width).read(start, all_ends[expert]));
    Rows(launch, sums + int64_t{8} * matrix_vectors * expert, 1, width).view(0, height, true, true).add_(product);
  }
}

// The delta rule's traffic grows with the tokens alone, as that of an elementwise kernel does, so the trace counts it as `other`.
bool add_all() {
  add_contract("other", "chunk_factors", "bf16", chunk_factors);
  for (const int variant : {0, 1}) {
    const std::string rule = variant ? "delta_bf16" : "mamba_bf16";
    add_contract("other", "chunk_states", rule, chunk_states, variant);
    add_contract("other", "chunk_outputs", variant ? "backward_bf16" : "forward_bf16", chunk_outputs, variant);
    add_contract("other", "chunk_states_backward", rule, chunk_states_backward, variant);
    add_contract("other", "chunk_value_gradients", rule, chunk_value_gradients, variant);
    add_contract("other", "chunk_key_gradients", rule, chunk_key_gradients, variant);
    add_contract("product", "grouped_matmul", variant ? "transposed_bf16" : "plain_bf16", grouped_matmul, variant);
  }
  for (const int columns : {128, 256, 512}) {
    const std::string suffix = std::to_string(columns) + "_bf16";
    add_contract("attention", "trie_attention", suffix, trie_attention, columns);
    add_contract("attention", "query_gradients", suffix, query_gradients, columns);
    add_contract("attention", "key_gradients", suffix, key_gradients, columns);
  }
  return add_contract("product", "grouped_outer_products", "bf16", grouped_outer_products);
}

const bool are_registered = add_all();

}  // namespace
}  // namespace sim
