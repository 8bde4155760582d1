// A mixture of experts: routing, the sort by expert, and the moves between tokens and sorted rows.
//
// `rows` has the shape [tokens, top_k], and holds the sorted row of each of a token's choices.

// An expert's place in a token's ranking. Of equal logits the lower expert comes first.
struct Candidate {
  float logit;
  int expert;

  DEVICE bool beats(Candidate other) const {
    return logit > other.logit || (logit == other.logit && expert < other.expert);
  }
};

// A warp takes one token: its softmax, its best experts in order, and their weights.
KERNEL(route, 32, In<float> logits, int normalizes, Out<float> probabilities, Out<Index> experts, Out<float> weights) {
  const Index token = blockIdx.x;
  const int count = logits.columns;
  const float infinity = __uint_as_float(0x7f800000u);
  float largest = -infinity;
  for (int expert = threadIdx.x; expert < count; expert += kWarp) largest = fmaxf(largest, get(logits, token, expert));
  largest = reduce_lanes(largest, kWarp, Max());
  const auto exponential = [&](int expert) { return expf(get(logits, token, expert) - largest); };
  float sum = 0;
  for (int expert = threadIdx.x; expert < count; expert += kWarp) sum += exponential(expert);
  sum = reduce_lanes(sum, kWarp, Add());
  for (int expert = threadIdx.x; expert < count; expert += kWarp) set(probabilities, token, expert, exponential(expert) / sum);

  Candidate previous{infinity, -1};
  int own_choice = 0;
  for (int choice = 0; choice < experts.columns; choice++) {
    Candidate best{-infinity, count};
    for (int expert = threadIdx.x; expert < count; expert += kWarp) {
      // NaN ranks first, so that a diverged run still picks valid experts, and its step is then skipped.
      const float logit = get(logits, token, expert);
      const Candidate candidate{logit != logit ? infinity : logit, expert};
      if (previous.beats(candidate) && candidate.beats(best)) best = candidate;
    }
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      const Candidate other{__shfl_xor_sync(0xffffffffu, best.logit, distance),
                            __shfl_xor_sync(0xffffffffu, best.expert, distance)};
      if (other.beats(best)) best = other;
    }
    if (choice == static_cast<int>(threadIdx.x)) own_choice = best.expert;
    previous = best;
  }

  const bool has_choice = threadIdx.x < experts.columns;
  const float own = has_choice ? exponential(own_choice) : 0;
  const float sum_of_chosen = reduce_lanes(own, kWarp, Add());
  if (has_choice) {
    set(experts, token, threadIdx.x, own_choice);
    set(weights, token, threadIdx.x, own / (normalizes ? sum_of_chosen : sum));
  }
}

// Either of the two gradients may be left out.
KERNEL(route_backward, 32, In<float> probabilities, In<Index> experts, int normalizes, In<float> grad_probabilities,
       In<float> grad_weights, Out<float> grad_logits) {
  __shared__ float grad_of_choices[kWarp];
  const Index token = blockIdx.x;
  const bool has_choice = threadIdx.x < experts.columns;
  const float chosen = has_choice ? get(probabilities, token, get(experts, token, threadIdx.x)) : 0;
  float grad_chosen = has_choice && grad_weights ? get(grad_weights, token, threadIdx.x) : 0;
  if (normalizes) {
    const float sum = reduce_lanes(chosen, kWarp, Add());
    grad_chosen = (grad_chosen - reduce_lanes(grad_chosen * chosen, kWarp, Add()) / sum) / sum;
  }
  grad_of_choices[threadIdx.x] = grad_chosen;
  __syncthreads();

  const auto gradient_of = [&](int expert) {
    float gradient = grad_probabilities ? get(grad_probabilities, token, expert) : 0;
    for (int choice = 0; choice < experts.columns; choice++) {
      if (get(experts, token, choice) == expert) gradient += grad_of_choices[choice];
    }
    return gradient;
  };
  float mean = 0;
  for (int expert = threadIdx.x; expert < probabilities.columns; expert += kWarp) {
    mean += get(probabilities, token, expert) * gradient_of(expert);
  }
  mean = reduce_lanes(mean, kWarp, Add());
  for (int expert = threadIdx.x; expert < probabilities.columns; expert += kWarp) {
    set(grad_logits, token, expert, get(probabilities, token, expert) * (gradient_of(expert) - mean));
  }
}

// A stable counting sort of the flattened choices. A block takes one expert, and each thread a run of choices. `ends`
// receives the row after each expert's last.
KERNEL(sort_by_expert, 256, In<Index> experts, Out<int> rows, Out<int> ends) {
  __shared__ int own_counts[256], lower_counts[256];
  const Index expert = blockIdx.x;
  const Index run = (experts.columns + blockDim.x - 1) / blockDim.x;
  const Index start = threadIdx.x * run;
  const Index end = start + run < experts.columns ? start + run : experts.columns;
  int own = 0, lower = 0;
  for (Index choice = start; choice < end; choice++) {
    const Index chosen = get(experts, 0, choice);
    own += chosen == expert;
    lower += chosen < expert;
  }
  own_counts[threadIdx.x] = own;
  lower_counts[threadIdx.x] = lower;
  __syncthreads();

  int row = 0;
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    row += lower_counts[thread] + (thread < threadIdx.x ? own_counts[thread] : 0);
  }
  for (Index choice = start; choice < end; choice++) {
    if (get(experts, 0, choice) == expert) set(rows, 0, choice, row++);
  }
  if (threadIdx.x + 1 == blockDim.x) set(ends, 0, expert, row);
}

// Copies each token to its sorted rows, times its weights if those are given.
KERNEL(scatter_to_experts, 256, In<Activation> by_token, In<int> rows, In<float> weights, Out<Activation> sorted) {
  const Index column = column_in_tile();
  const Vector values = load(by_token, blockIdx.x, column);
  for (int choice = 0; choice < rows.columns; choice++) {
    const float weight = weights ? get(weights, blockIdx.x, choice) : 1;
    Vector weighted;
    EACH(i) weighted[i] = values[i] * weight;
    store(sorted, get(rows, blockIdx.x, choice), column, weighted);
  }
}

// Sums each token's sorted rows, times its weights if those are given.
KERNEL(sum_over_experts, 256, In<Activation> sorted, In<int> rows, In<float> weights, Out<Activation> by_token) {
  const Index column = column_in_tile();
  Vector sum{};
  for (int choice = 0; choice < rows.columns; choice++) {
    const float weight = weights ? get(weights, blockIdx.x, choice) : 1;
    const Vector values = load(sorted, get(rows, blockIdx.x, choice), column);
    EACH(i) sum[i] += values[i] * weight;
  }
  store(by_token, blockIdx.x, column, sum);
}

// Computes the gradient of the weights of `sum_over_experts`. A warp takes one choice of one token.
KERNEL(expert_weight_gradients, 32, In<Activation> sorted, In<int> rows, In<Activation> grad_by_token,
       Out<float> grad_weights) {
  const Index row = get(rows, blockIdx.x, blockIdx.y);
  float sum = 0;
  for (Index column = threadIdx.x * kVector; column < sorted.columns; column += kWarp * kVector) {
    sum += dot(load(sorted, row, column), load(grad_by_token, blockIdx.x, column));
  }
  sum = reduce_lanes(sum, kWarp, Add());
  if (threadIdx.x == 0) set(grad_weights, blockIdx.x, blockIdx.y, sum);
}
