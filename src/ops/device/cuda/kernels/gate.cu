// The gate of an MLP, `activation(gate) * up`: SwiGLU, GeGLU and ReGLU, and attention's sigmoid gate.

// The variants of `Activation` in the Rust code have the same numbers.
enum ActivationFunction { kIdentity = -1, kSilu, kRelu, kGelu, kGeluTanh, kSigmoid };

// A function's value, and its derivative.
struct Activated {
  float value, slope;
};

DEVICE Activated sigmoid(float x, float slope_of_x) {
  const float value = __fdividef(1, 1 + __expf(-x));
  return {value, value * (1 - value) * slope_of_x};
}

// Every activation but the sigmoid is `x * factor(x)`.
DEVICE Activated factor_of(int function, float x) {
  constexpr float kRootOfHalf = 0.70710678f;
  constexpr float kDensityAtZero = 0.39894228f;
  constexpr float kCubic = 0.044715f;
  switch (function) {
    case kIdentity:
      return {1, 0};
    case kRelu:
      return {x > 0 ? 1.0f : 0.0f, 0};
    case kGelu:
      return {0.5f * (1 + erff(x * kRootOfHalf)), kDensityAtZero * __expf(-0.5f * x * x)};
    case kGeluTanh:
      // The usual form is (1 + tanh(u)) / 2, which equals sigmoid(2u).
      return sigmoid(4 * kDensityAtZero * x * (1 + kCubic * x * x), 4 * kDensityAtZero * (1 + 3 * kCubic * x * x));
    default:
      return sigmoid(x, 1);
  }
}

DEVICE Activated activate(int function, float x) {
  const Activated factor = factor_of(function, x);
  return function == kSigmoid ? factor : Activated{x * factor.value, factor.value + x * factor.slope};
}

// A row that is cast belongs to one block, which then takes several turns.
#define EACH_COLUMN(matrix) \
  for (Index column = column_in_tile(); column < matrix.columns; column += gridDim.y * blockDim.x * kVector)

KERNEL(gate, 256, In<Activation> gate, In<Activation> up, int function, Out<Activation> output, ROW_CAST) {
  EACH_COLUMN(output) {
    const Vector gates = load(gate, blockIdx.x, column);
    Vector values = load(up, blockIdx.x, column);
    EACH(i) values[i] *= activate(function, gates[i]).value;
    store(output, blockIdx.x, column, values);
  }
  cast_row(blockIdx.x, result, cast, scales);
}

KERNEL(gate_backward, 256, In<Activation> gate, In<Activation> up, int function, In<Activation> grad_output,
       Out<Activation> grad_gate, Out<Activation> grad_up, ROW_CAST) {
  EACH_COLUMN(grad_output) {
    const Vector gates = load(gate, blockIdx.x, column);
    const Vector ups = load(up, blockIdx.x, column);
    const Vector gradient = load(grad_output, blockIdx.x, column);
    Vector of_gate, of_up;
    EACH(i) {
      const Activated activated = activate(function, gates[i]);
      of_gate[i] = gradient[i] * ups[i] * activated.slope;
      of_up[i] = gradient[i] * activated.value;
    }
    store(grad_gate, blockIdx.x, column, of_gate);
    store(grad_up, blockIdx.x, column, of_up);
  }
  cast_row(blockIdx.x, result, cast, scales);
}
