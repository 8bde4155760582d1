// The optimizer's passes over flat shards, each of which is a view with one row.

// Each block stores the sum of the squares of its share of `values`.
KERNEL(sum_squares, 256, In<float> values, Out<float> sums) {
  const Index step = static_cast<Index>(gridDim.x) * blockDim.x * kVector;
  float sum = 0;
  for (Index column = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) * kVector; column < values.columns;
       column += step) {
    const Vector vector = load(values, 0, column);
    sum += dot(vector, vector);
  }
  sum = reduce_block(sum, Add());
  if (threadIdx.x == 0) set(sums, 0, blockIdx.x, sum);
}

// Clips the gradient, applies AdamW, stores the weights in bf16 if `rounded` is given, and zeroes the gradient. The
// rates are `1 - beta`, which the host computes in double precision, as it does the bias corrections.
KERNEL(adamw, 256, InOut<float> weights, InOut<float> gradient, InOut<float> first_moment, InOut<float> second_moment,
       Out<bf16> rounded, float gradient_scale, float decay, float first_rate, float second_rate, float step_size,
       float second_correction, float epsilon) {
  const Index column = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) * kVector;
  const Vector gradients = load(gradient, 0, column);
  Vector values = load(weights, 0, column);
  Vector first = load(first_moment, 0, column);
  Vector second = load(second_moment, 0, column);
  EACH(i) {
    const float clipped = gradients[i] * gradient_scale;
    first[i] += first_rate * (clipped - first[i]);
    second[i] += second_rate * (clipped * clipped - second[i]);
    values[i] -= decay * values[i];
    values[i] -= step_size * first[i] / (sqrtf(second[i]) * second_correction + epsilon);
  }
  store(weights, 0, column, values);
  store(rounded, 0, column, values);
  store(first_moment, 0, column, first);
  store(second_moment, 0, column, second);
  store(gradient, 0, column, Vector{});
}
