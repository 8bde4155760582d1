// What DeltaNet and Mamba-2 compute around their chunks: the gates before, the gated norm after, and a decoding step.

// A head's time step, which is the softplus of its logit within limits, and the rate at which its state decays.
struct TimeStep {
  float value, slope, rate;

  DEVICE TimeStep(float logit, float log_rate, float least, float most) : rate(expf(log_rate)) {
    const float softplus = fmaxf(logit, 0) + log1pf(expf(-fabsf(logit)));
    value = softplus < least ? least : softplus > most ? most : softplus;
    slope = value == softplus ? sigmoid(logit, 1).value : 0;
  }
};

#define GATE_INPUTS                                                                                           \
  In<Activation> step_logits, In<Activation> beta_logits, In<Activation> step_biases, In<Activation> log_rates, \
      float least_step, float most_step

// A thread takes one head. Without `beta_logits`, beta is the time step, as in Mamba-2.
KERNEL(decay_gates, 32, GATE_INPUTS, Out<float> log_decays, Out<float> betas) {
  const Index head = blockIdx.y * kWarp + threadIdx.x;
  if (head >= step_logits.columns) return;
  const float bias = widen(get(step_biases, 0, head)), log_rate = widen(get(log_rates, 0, head));
  EACH_TOKEN(step_logits) {
    const TimeStep step(widen(get(step_logits, token, head)) + bias, log_rate, least_step, most_step);
    set(log_decays, token, head, -step.rate * step.value);
    set(betas, token, head, beta_logits ? sigmoid(widen(get(beta_logits, token, head)), 1).value : step.value);
  }
}

// Each block stores its tokens' share of the two parameters' gradients as one row of `grad_biases` and of `grad_rates`.
KERNEL(decay_gates_backward, 32, GATE_INPUTS, In<float> grad_log_decays, In<float> grad_betas,
       Out<Activation> grad_step_logits, Out<Activation> grad_beta_logits, Out<float> grad_biases, Out<float> grad_rates) {
  const Index head = blockIdx.y * kWarp + threadIdx.x;
  if (head >= step_logits.columns) return;
  const float bias = widen(get(step_biases, 0, head)), log_rate = widen(get(log_rates, 0, head));
  float of_bias = 0, of_rate = 0;
  EACH_TOKEN(step_logits) {
    const TimeStep step(widen(get(step_logits, token, head)) + bias, log_rate, least_step, most_step);
    const float through_decay = -step.rate * get(grad_log_decays, token, head), of_beta = get(grad_betas, token, head);
    const float of_logit = (through_decay + (beta_logits ? 0 : of_beta)) * step.slope;
    of_bias += of_logit;
    of_rate += through_decay * step.value;
    store(grad_step_logits, token, head, Vector{{of_logit}}, 1);
    if (!beta_logits) continue;
    store(grad_beta_logits, token, head, Vector{{sigmoid(widen(get(beta_logits, token, head)), of_beta).slope}}, 1);
  }
  store(grad_biases, blockIdx.x, head, Vector{{of_bias}}, 1);
  store(grad_rates, blockIdx.x, head, Vector{{of_rate}}, 1);
}

// Computes `rms_norm(input) * activation(gate)` for each head, which a group of `lanes` threads takes.
KERNEL(gated_norm, 256, In<Activation> input, In<Activation> gate, In<Activation> weight, float epsilon, int function,
       int lanes, Out<Activation> output) {
  const int width = weight.columns, start = threadIdx.x % lanes * kVector;
  const Span span{start, width - start};
  const Head head(static_cast<Index>(blockIdx.x) * (blockDim.x / lanes) + threadIdx.x / lanes, input.rows,
                  input.columns / width, width);
  Vector values = head.read(input, head.token, span);
  const Vector gates = head.read(gate, head.token, span), gain = load(weight, 0, start);
  const float scale = rsqrtf(reduce_lanes(dot(values, values), lanes, Add()) / width + epsilon);
  EACH(i) values[i] *= scale * gain[i] * activate(function, gates[i]).value;
  head.write(output, head.token, span, values);
}

// Each group of lanes stores its share of the weight's gradient as one row of `grad_weight`.
KERNEL(gated_norm_backward, 256, In<Activation> input, In<Activation> gate, In<Activation> weight, float epsilon,
       int function, int lanes, In<Activation> grad_output, Out<Activation> grad_input, Out<Activation> grad_gate,
       Out<float> grad_weight) {
  const int width = weight.columns, start = threadIdx.x % lanes * kVector;
  const Span span{start, width - start};
  const Index heads = input.columns / width, groups = blockDim.x / lanes;
  const Vector gain = load(weight, 0, start);
  Vector grad_gain{};
  for (Index first = blockIdx.x * groups; first < input.rows * heads; first += gridDim.x * groups) {
    const Head head(first + threadIdx.x / lanes, input.rows, heads, width);
    Vector normed = head.read(input, head.token, span), gradient = head.read(grad_output, head.token, span);
    Vector of_gate = head.read(gate, head.token, span);
    const float mean_square = reduce_lanes(dot(normed, normed), lanes, Add()) / width;
    const float scale = head.exists ? rsqrtf(mean_square + epsilon) : 0;
    EACH(i) {
      const Activated activated = activate(function, of_gate[i]);
      normed[i] *= scale;
      of_gate[i] = gradient[i] * normed[i] * gain[i] * activated.slope;
      grad_gain[i] += gradient[i] * activated.value * normed[i];
      gradient[i] *= activated.value * gain[i];
    }
    const float along = reduce_lanes(dot(gradient, normed), lanes, Add()) / width;
    EACH(i) gradient[i] = (gradient[i] - along * normed[i]) * scale;
    head.write(grad_input, head.token, span, gradient);
    head.write(grad_gate, head.token, span, of_gate);
  }
  store(grad_weight, blockIdx.x * groups + threadIdx.x / lanes, start, grad_gain);
}

// So many neighbouring threads share the rows of one vector of columns, and add up their results by shuffles.
constexpr int kRowLanes = 8;

DEVICE Index column_of_row_lanes() { return (static_cast<Index>(blockIdx.y) * blockDim.x + threadIdx.x) / kRowLanes * kVector; }

// Applies the rule to one new token of each sequence. A block takes some columns of one head's state, and `states` has
// a row for each sequence, head and element of a key. The second pass over the state finds it in the cache.
KERNEL(delta_rule_step, 128, In<Activation> query, In<Activation> key, In<Activation> value, In<float> log_decays,
       In<float> betas, In<bool> advances, int erases, Out<Activation> output, InOut<float> states) {
  const Index heads = betas.columns, sequence = blockIdx.x / heads, head = blockIdx.x % heads;
  const int key_dim = states.rows / gridDim.x, value_dim = states.columns, lane = threadIdx.x % kRowLanes;
  const Index column = column_of_row_lanes(), first_row = static_cast<Index>(blockIdx.x) * key_dim;
  const Index key_start = head / (heads * key_dim / key.columns) * key_dim;
  const auto element = [&](const In<Activation>& of, int row) { return widen(get(of, sequence, key_start + row)); };

  Vector read{}, held{};
  float query_square = 0, key_square = 0, overlap = 0;
  for (int row = lane; row < key_dim; row += kRowLanes) {
    const float of_query = element(query, row), of_key = element(key, row);
    const Vector state = load(states, first_row + row, column);
    query_square += of_query * of_query;
    key_square += of_key * of_key;
    overlap += of_query * of_key;
    EACH(i) {
      read[i] += of_query * state[i];
      held[i] += of_key * state[i];
    }
  }
  const auto total = [](float part) { return reduce_lanes(part, kRowLanes, Add()); };
  constexpr float kEpsilon = 1e-6f;
  const float query_scale = erases ? rsqrtf((total(query_square) + kEpsilon) * key_dim) : 1;
  const float key_scale = erases ? rsqrtf(total(key_square) + kEpsilon) : 1;
  const float decay = expf(get(log_decays, sequence, head)), beta = get(betas, sequence, head);
  overlap = total(overlap);

  Vector written = load(value, sequence, head * value_dim + column, value_dim - column);
  EACH(i) {
    if (erases) written[i] -= total(held[i]) * decay * key_scale;
    written[i] *= beta * key_scale;
    read[i] = (total(read[i]) * decay + overlap * written[i]) * query_scale;
  }
  if (lane == 0) store(output, sequence, head * value_dim + column, read, value_dim - column);

  if (!get(advances, sequence, 0)) return;
  for (int row = lane; row < key_dim; row += kRowLanes) {
    const float of_key = element(key, row);
    Vector state = load(states, first_row + row, column);
    EACH(i) state[i] = state[i] * decay + of_key * written[i];
    store(states, first_row + row, column, state);
  }
}
