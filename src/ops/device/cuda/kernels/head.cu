// The log-softmax of the LM head, on the logits of one chunk of the vocabulary. A block takes one row.
//
// `targets` has a row for each target, sorted by the row of logits that predicts it: its index in the pack, and its
// token. Those of row `r` are `target_starts[r]..target_starts[r + 1]`. The kernels apply the `soft_cap`, of which 0
// is none.

DEVICE float capped(float logit, float soft_cap) { return soft_cap > 0 ? soft_cap * tanhf(logit / soft_cap) : logit; }

// Reads each logit once. Stores the logits of the targets whose tokens lie in the chunk, and three statistics of the
// row: `log(sum(exp(x)))`, the log of the norm of `exp(x)`, and the mean of `x` under the chunk's softmax.
KERNEL(summarize_logits, 256, In<float> logits, int first_token, In<int> target_starts, In<int> targets,
       float soft_cap, Out<float> target_logits, Out<float> statistics) {
  const Index row = blockIdx.x;
  // The sums are relative to the largest logit so far, and are rescaled when a larger one appears.
  float largest = -3e38f;
  float sum = 0, sum_of_squares = 0, weighted_sum = 0;
  const auto rescale = [&](float new_largest) {
    const float factor = __expf(largest - new_largest);
    sum *= factor;
    sum_of_squares *= factor * factor;
    weighted_sum *= factor;
    largest = new_largest;
  };
  for (Index column = threadIdx.x * kVector; column < logits.columns; column += blockDim.x * kVector) {
    Vector values = load(logits, row, column);
    EACH(i) values[i] = capped(values[i], soft_cap);
    const int count = elements_within(logits.columns - column, kVector);
    float new_largest = largest;
    EACH(i) if (i < count) new_largest = fmaxf(new_largest, values[i]);
    rescale(new_largest);
    EACH(i) {
      const float exponential = i < count ? __expf(values[i] - largest) : 0;
      sum += exponential;
      sum_of_squares += exponential * exponential;
      weighted_sum += exponential * values[i];
    }
  }
  rescale(reduce_block(largest, Max()));
  sum = reduce_block(sum, Add());
  sum_of_squares = reduce_block(sum_of_squares, Add());
  weighted_sum = reduce_block(weighted_sum, Add());
  if (threadIdx.x == 0) {
    set(statistics, row, 0, largest + logf(sum));
    set(statistics, row, 1, largest + logf(sum_of_squares) / 2);
    set(statistics, row, 2, weighted_sum / sum);
  }

  const int end = get(target_starts, 0, row + 1);
  for (int target = get(target_starts, 0, row) + threadIdx.x; target < end; target += blockDim.x) {
    const Index column = get(targets, target, 1) - first_token;
    if (column < 0 || column >= logits.columns) continue;
    set(target_logits, 0, get(targets, target, 0), capped(get(logits, row, column), soft_cap));
  }
}

// A log-prob's gradient is its target's one-hot vector minus the softmax. Each row of `grad_logits` may begin where
// the same row of `logits` does, so that the gradient needs no memory of its own.
KERNEL(logit_gradients, 256, In<float> logits, int first_token, In<int> target_starts, In<int> targets,
       float soft_cap, In<float> log_sums, In<float> grad_logprobs, Out<Activation> grad_logits) {
  const Index row = blockIdx.x;
  const int start = get(target_starts, 0, row);
  const int end = get(target_starts, 0, row + 1);
  const float log_sum = get(log_sums, 0, row);
  float total = 0;
  for (int target = start; target < end; target++) total += get(grad_logprobs, 0, get(targets, target, 0));

  for (Index tile = 0; tile < logits.columns; tile += blockDim.x * kVector) {
    const Index column = tile + threadIdx.x * kVector;
    Vector values = load(logits, row, column), slopes;
    EACH(i) {
      const float logit = capped(values[i], soft_cap);
      slopes[i] = soft_cap > 0 ? 1 - logit * logit / (soft_cap * soft_cap) : 1;
      values[i] = -total * __expf(logit - log_sum);
    }
    for (int target = start; target < end; target++) {
      const Index place = get(targets, target, 1) - first_token - column;
      if (place < 0 || place >= kVector) continue;
      const float own = get(grad_logprobs, 0, get(targets, target, 0));
      EACH(i) values[i] += i == place ? own : 0;
    }
    EACH(i) values[i] *= slopes[i];
    // In bf16 a thread overwrites logits that belong to other threads, which must have read them first.
    __syncthreads();
    store(grad_logits, row, column, values);
  }
}
