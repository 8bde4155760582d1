// RMSNorm, fused with the residual addition before it. A block holds a whole row in registers, so it reads it once.

// The blocks take turns with the rows of a weight that has several, and a weight that is left out is zero.
DEVICE Vector load_gain(const In<Activation>& weight, Index column, float offset, int count = kVector) {
  Vector gain = load(weight, weight.rows > 1 ? blockIdx.x % static_cast<unsigned>(weight.rows) : 0, column, count);
  EACH(i) gain[i] += offset;
  return gain;
}

DEVICE Vector load_sum(const In<float>& stream, const In<Activation>& update, Index row, Index column) {
  Vector sum = load(stream, row, column);
  const Vector added = load(update, row, column);
  EACH(i) sum[i] += added[i];
  return sum;
}

// Normalises `stream + update`. Either term may be left out, and so may `sum`.
KERNEL(rms_norm, 1024, In<float> stream, In<Activation> update, In<Activation> weight, float offset, float epsilon,
       Out<float> sum, Out<Activation> output, ROW_CAST) {
  const Index row = blockIdx.x;
  const Index column = threadIdx.x * kVector;
  Vector values = load_sum(stream, update, row, column);
  store(sum, row, column, values);

  const Vector gain = load_gain(weight, column, offset);
  const float scale = rsqrtf(reduce_block(dot(values, values), Add()) / output.columns + epsilon);
  EACH(i) values[i] = values[i] * scale * gain[i];
  store(output, row, column, values);
  cast_row(row, result, cast, scales);
}

// Computes the gradient of `stream + update`, adds `grad_sum` to it, and stores it in either dtype or both. Each block
// also stores its rows' share of the weight's gradient as one row of `grad_weight`.
KERNEL(rms_norm_backward, 1024, In<float> stream, In<Activation> update, In<Activation> weight, float offset,
       float epsilon, In<Activation> grad_output, In<float> grad_sum, Out<float> grad_stream,
       Out<Activation> grad_update, Out<float> grad_weight, ROW_CAST) {
  const Index column = threadIdx.x * kVector;
  const float per_column = 1.0f / grad_output.columns;
  Vector grad_gain{};
  for (Index row = blockIdx.x; row < grad_output.rows; row += gridDim.x) {
    Vector normed = load_sum(stream, update, row, column);
    Vector gradient = load(grad_output, row, column);
    const float scale = rsqrtf(reduce_block(dot(normed, normed), Add()) * per_column + epsilon);
    const Vector gain = load_gain(weight, column, offset);
    EACH(i) {
      normed[i] *= scale;
      grad_gain[i] += gradient[i] * normed[i];
      gradient[i] *= gain[i];
    }

    // Scaling a row does not change the output, so the gradient's component along the row is removed.
    const Vector passed_on = load(grad_sum, row, column);
    const float along = reduce_block(dot(gradient, normed), Add()) * per_column;
    EACH(i) gradient[i] = (gradient[i] - along * normed[i]) * scale + passed_on[i];
    store(grad_stream, row, column, gradient);
    store(grad_update, row, column, gradient);
  }
  store(grad_weight, blockIdx.x, column, grad_gain);
  for (Index row = blockIdx.x; row < cast.rows; row += gridDim.x) cast_row(row, result, cast, scales);
}
