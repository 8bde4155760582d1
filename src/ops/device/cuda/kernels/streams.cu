// Qwen4's hyper-connections, in which the residual stream is several streams of the hidden size side by side.

// Computes a part's input, which is the mean of the streams after a sigmoid gate for each element.
KERNEL(mix_streams, 256, In<Activation> streams, In<Activation> logits, Out<Activation> output) {
  const Index column = column_in_tile(), width = output.columns, count = streams.columns / width;
  Vector mean{};
  for (Index start = column; column < width && start < streams.columns; start += width) {
    const Vector values = load(streams, blockIdx.x, start), gates = load(logits, blockIdx.x, start);
    EACH(i) mean[i] += values[i] * sigmoid(gates[i], 1).value / count;
  }
  store(output, blockIdx.x, column, mean);
}

KERNEL(mix_streams_backward, 256, In<Activation> streams, In<Activation> logits, In<Activation> grad_output,
       Out<Activation> grad_streams, Out<Activation> grad_logits) {
  const Index column = column_in_tile(), width = grad_output.columns, count = streams.columns / width;
  const Vector gradient = load(grad_output, blockIdx.x, column);
  for (Index start = column; column < width && start < streams.columns; start += width) {
    Vector values = load(streams, blockIdx.x, start), gates = load(logits, blockIdx.x, start);
    EACH(i) {
      const Activated gate = sigmoid(gates[i], values[i]);
      values[i] = gradient[i] * gate.value / count;
      gates[i] = gradient[i] * gate.slope / count;
    }
    store(grad_streams, blockIdx.x, start, values, width - column);
    store(grad_logits, blockIdx.x, start, gates, width - column);
  }
}

// Returns the weight with which a token's update enters one stream.
DEVICE Activated injection_weight(const In<Activation>& logits, Index stream) {
  const Activated half = sigmoid(widen(get(logits, blockIdx.x, stream)) / logits.columns, 1.0f / logits.columns);
  return {2 * half.value, 2 * half.slope};
}

KERNEL(inject_into_streams, 256, In<float> streams, In<Activation> update, In<Activation> logits, Out<float> output) {
  const Index column = column_in_tile(), width = update.columns;
  const Vector added = load(update, blockIdx.x, column);
  for (Index stream = 0; column < width && stream < logits.columns; stream++) {
    const float weight = injection_weight(logits, stream).value;
    Vector values = load(streams, blockIdx.x, stream * width + column);
    EACH(i) values[i] += weight * added[i];
    store(output, blockIdx.x, stream * width + column, values, width - column);
  }
}

// A block takes one token. The second pass over its gradient finds that in the cache.
KERNEL(inject_into_streams_backward, 256, In<float> grad_output, In<Activation> update, In<Activation> logits,
       Out<Activation> grad_update, Out<Activation> grad_logits) {
  const Index width = update.columns;
  EACH_COLUMN(update) {
    Vector sum{};
    for (Index stream = 0; stream < logits.columns; stream++) {
      const float weight = injection_weight(logits, stream).value;
      const Vector gradient = load(grad_output, blockIdx.x, stream * width + column);
      EACH(i) sum[i] += weight * gradient[i];
    }
    store(grad_update, blockIdx.x, column, sum);
  }
  for (Index stream = 0; stream < logits.columns; stream++) {
    float along = 0;
    EACH_COLUMN(update) {
      along += dot(load(grad_output, blockIdx.x, stream * width + column, width - column), load(update, blockIdx.x, column));
    }
    along = reduce_block(along, Add()) * injection_weight(logits, stream).slope;
    if (threadIdx.x == 0) store(grad_logits, blockIdx.x, stream, Vector{{along}}, 1);
  }
}
