// The short causal convolution of DeltaNet, Mamba-2 and LFM, with its bias and its activation.
//
// `earlier[d - 1][token]` is the row that the tap at distance `d` reads. A row past the input's last is one of `saved`,
// or zeros if that is left out. A thread keeps the filters of its channels in registers, and takes many tokens.

constexpr int kMostTaps = 4;

// The weights of a thread's channels, by their distance from the token.
struct Filter {
  Vector taps[kMostTaps], bias;
  int length;

  DEVICE Filter(const In<Activation>& weights, const In<Activation>& biases, Index column)
      : taps{}, bias(load(biases, 0, column)), length(weights.columns) {
    UNROLL for (int distance = 0; distance < kMostTaps; distance++) {
      EACH(i) {
        if (distance < length && column + i < weights.rows) {
          taps[distance][i] = widen(get(weights, column + i, length - 1 - distance));
        }
      }
    }
  }

  DEVICE Vector apply(const Vector (&window)[kMostTaps]) const {
    Vector sum = bias;
    UNROLL for (int distance = 0; distance < kMostTaps; distance++) {
      EACH(i) sum[i] += taps[distance][i] * window[distance][i];
    }
    return sum;
  }
};

DEVICE void load_window(const In<Activation>& input, const In<float>& saved, const In<Index>& earlier, Index token,
                        Index column, Vector (&window)[kMostTaps]) {
  UNROLL for (int distance = 0; distance < kMostTaps; distance++) {
    window[distance] = {};
    if (distance > earlier.rows) continue;
    const Index row = distance == 0 ? token : get(earlier, distance - 1, token);
    window[distance] = row < input.rows ? load(input, row, column) : load(saved, row - input.rows, column);
  }
}

// Each block takes an equal share of consecutive tokens, whose windows overlap in the cache.
#define EACH_TOKEN(matrix)                                                      \
  for (Index share = (matrix.rows + gridDim.x - 1) / gridDim.x, token = blockIdx.x * share; \
       token < (blockIdx.x + 1) * share && token < matrix.rows; token++)

KERNEL(short_conv, 256, In<Activation> input, In<Activation> weights, In<Activation> biases, int function,
       In<Index> earlier, In<float> saved, Out<Activation> output) {
  const Index column = column_in_tile();
  const Filter filter(weights, biases, column);
  EACH_TOKEN(input) {
    Vector window[kMostTaps];
    load_window(input, saved, earlier, token, column, window);
    Vector sum = filter.apply(window);
    EACH(i) sum[i] = activate(function, sum[i]).value;
    store(output, token, column, sum);
  }
}

// Computes the gradient of the sums before the activation. Each block also stores its tokens' share of the filter's
// gradient, tap after tap, and of the bias's, as one row of `grad_weights` and of `grad_biases`.
KERNEL(short_conv_backward, 256, In<Activation> input, In<Activation> weights, In<Activation> biases, int function,
       In<Index> earlier, In<Activation> grad_output, Out<Activation> grad_sums, Out<float> grad_weights,
       Out<float> grad_biases) {
  const Index column = column_in_tile();
  const Filter filter(weights, biases, column);
  Vector of_taps[kMostTaps] = {}, of_bias{};
  EACH_TOKEN(input) {
    Vector window[kMostTaps];
    load_window(input, In<float>{}, earlier, token, column, window);
    const Vector sum = filter.apply(window);
    Vector gradient = load(grad_output, token, column);
    EACH(i) {
      gradient[i] *= activate(function, sum[i]).slope;
      of_bias[i] += gradient[i];
      UNROLL for (int distance = 0; distance < kMostTaps; distance++) of_taps[distance][i] += gradient[i] * window[distance][i];
    }
    store(grad_sums, token, column, gradient);
  }
  store(grad_biases, blockIdx.x, column, of_bias);
  UNROLL for (int distance = 0; distance < kMostTaps; distance++) {
    if (distance >= filter.length) continue;
    store(grad_weights, static_cast<Index>(blockIdx.x + 1) * filter.length - 1 - distance, column, of_taps[distance]);
  }
}

// The later tokens that read `token` are `readers[starts[token]..starts[token + 1]]`, each as `4 * row + distance`.
KERNEL(short_conv_input_gradient, 256, In<Activation> grad_sums, In<Activation> weights, In<int> starts, In<int> readers,
       Out<Activation> grad_input) {
  const Index column = column_in_tile();
  const Filter filter(weights, In<Activation>{}, column);
  EACH_TOKEN(grad_sums) {
    Vector sum = load(grad_sums, token, column);
    EACH(i) sum[i] *= filter.taps[0][i];
    for (int index = get(starts, 0, token), end = get(starts, 0, token + 1); index < end; index++) {
      const int reader = get(readers, 0, index);
      const Vector gradient = load(grad_sums, reader / kMostTaps, column);
      UNROLL for (int distance = 1; distance < kMostTaps; distance++) {
        // A factor keeps the taps in registers, where a condition would become an index into local memory.
        const float is_own = distance == reader % kMostTaps;
        EACH(i) sum[i] += is_own * gradient[i] * filter.taps[distance][i];
      }
    }
    store(grad_input, token, column, sum);
  }
}

// Convolves one new token of each sequence. `latest` has each sequence's earlier inputs in consecutive rows, newest
// first, and a sequence that `advances` shifts its token into them.
KERNEL(short_conv_step, 256, In<Activation> input, In<Activation> weights, In<Activation> biases, int function,
       In<bool> advances, Out<Activation> output, InOut<float> latest) {
  const Index sequence = blockIdx.x, column = column_in_tile();
  const Filter filter(weights, biases, column);
  const Index history = latest.rows / input.rows, first = sequence * history, dilation = history / (filter.length - 1);
  Vector window[kMostTaps] = {load(input, sequence, column)};
  UNROLL for (int distance = 1; distance < kMostTaps; distance++) {
    if (distance < filter.length) window[distance] = load(latest, first + distance * dilation - 1, column);
  }
  Vector sum = filter.apply(window);
  EACH(i) sum[i] = activate(function, sum[i]).value;
  store(output, sequence, column, sum);

  if (!get(advances, sequence, 0)) return;
  for (Index row = first + history - 1; row > first; row--) store(latest, row, column, load(latest, row - 1, column));
  store(latest, first, column, window[0]);
}
