// gpt-oss's experts: their biases, and their clamped activation. `ends` has the sorted row after each expert's last.

DEVICE Index expert_of_row(const In<int>& ends, Index row) {
  Index low = 0, high = ends.columns - 1;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (get(ends, 0, middle) > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

KERNEL(add_expert_biases, 256, In<Activation> biases, In<int> ends, InOut<Activation> rows) {
  const Index column = column_in_tile();
  const Vector bias = load(biases, expert_of_row(ends, blockIdx.x), column);
  Vector values = load(rows, blockIdx.x, column);
  EACH(i) values[i] += bias[i];
  store(rows, blockIdx.x, column, values);
}

// Adds each expert's rows to its row of `sums`, which gives the gradient of its bias.
KERNEL(sum_by_expert, 256, In<Activation> rows, In<int> ends, InOut<float> sums) {
  const Index expert = blockIdx.x, column = column_of_row_lanes();
  const int lane = threadIdx.x % kRowLanes, end = get(ends, 0, expert);
  Vector sum = lane == 0 ? load(sums, expert, column) : Vector{};
  for (Index row = (expert > 0 ? get(ends, 0, expert - 1) : 0) + lane; row < end; row += kRowLanes) {
    const Vector values = load(rows, row, column);
    EACH(i) sum[i] += values[i];
  }
  EACH(i) sum[i] = reduce_lanes(sum[i], kRowLanes, Add());
  if (lane == 0) store(sums, expert, column, sum);
}

// The gate and up of a thread's outputs, which alternate in its two vectors of inputs, after their biases.
struct ClampedPairs {
  Vector halves[2];

  DEVICE ClampedPairs(const In<Activation>& gate_up, const In<Activation>& biases, const In<int>& ends, Index column) {
    const Index expert = expert_of_row(ends, blockIdx.x);
    BOTH(half) {
      const Vector bias = load(biases, expert, 2 * column + half * kVector);
      halves[half] = load(gate_up, blockIdx.x, 2 * column + half * kVector);
      EACH(i) halves[half][i] += bias[i];
    }
  }

  DEVICE float& gate(int index) { return halves[index / 4][index % 4 * 2]; }
  DEVICE float& up(int index) { return halves[index / 4][index % 4 * 2 + 1]; }
};

// Unlike `fminf` and `fmaxf`, these comparisons keep a NaN, so that a diverged step is noticed.
DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
DEVICE float within(float value, float limit) { return value < -limit ? -limit : at_most(value, limit); }

KERNEL(clamped_gate, 256, In<Activation> gate_up, In<Activation> biases, In<int> ends, float alpha, float limit,
       Out<Activation> output) {
  const Index column = column_in_tile();
  ClampedPairs pairs(gate_up, biases, ends, column);
  Vector values;
  EACH(i) {
    const float gate = at_most(pairs.gate(i), limit);
    values[i] = gate * sigmoid(alpha * gate, alpha).value * (within(pairs.up(i), limit) + 1);
  }
  store(output, blockIdx.x, column, values);
}

KERNEL(clamped_gate_backward, 256, In<Activation> gate_up, In<Activation> biases, In<int> ends, float alpha, float limit,
       In<Activation> grad_output, Out<Activation> grad_gate_up) {
  const Index column = column_in_tile();
  ClampedPairs pairs(gate_up, biases, ends, column);
  const Vector gradient = load(grad_output, blockIdx.x, column);
  EACH(i) {
    const float gate = at_most(pairs.gate(i), limit), up = within(pairs.up(i), limit);
    const Activated factor = sigmoid(alpha * gate, alpha);
    pairs.gate(i) = gate == pairs.gate(i) ? gradient[i] * (up + 1) * (factor.value + gate * factor.slope) : 0;
    pairs.up(i) = up == pairs.up(i) ? gradient[i] * gate * factor.value : 0;
  }
  BOTH(half) store(grad_gate_up, blockIdx.x, 2 * column + half * kVector, pairs.halves[half]);
}
