// The work between the query, key and value projections and attention: an optional RMSNorm of each head, RoPE, and the
// copy of each token to the rows that flash attention reads it from, which in decoding are the KV cache's.
//
// A group of `lanes` threads takes one head of one token. Each thread holds two vectors, whose elements RoPE pairs.

// The place of one of a thread's two vectors within a head.
struct Span {
  int start, count;
};

struct HeadPart {
  Span spans[2];
  // The column of the cosines and sines, or -1 in the part of a head that is not rotated.
  int angle;
};

DEVICE HeadPart part_of_lane(int lanes, int head_width, int pairs) {
  const int lane = threadIdx.x % lanes;
  const int start = lane * kVector;
  if (start < pairs) return {{{start, pairs - start}, {pairs + start, pairs - start}}, start};
  const int rest = 2 * pairs + 2 * kVector * (lane - (pairs + kVector - 1) / kVector);
  return {{{rest, head_width - rest}, {rest + kVector, head_width - rest - kVector}}, -1};
}

// One head of one token. A thread past the last head has no elements, but still takes part in the shuffles.
struct Head {
  Index token, column;
  bool exists;

  DEVICE Head(Index index, Index tokens, Index heads, int width)
      : token(index / heads), column((index - token * heads) * width), exists(token < tokens) {}

  DEVICE Vector read(const In<Activation>& from, Index row, Span span) const {
    return load(from, row, column + span.start, exists ? span.count : 0);
  }

  DEVICE void write(const Out<Activation>& to, Index row, Span span, const Vector& values) const {
    store(to, row, column + span.start, values, exists ? span.count : 0);
  }

  // Calls `visit` with each row that holds a copy of the token. Without the lists, that is the token's own row.
  template <class Visit>
  DEVICE void each_copy(const In<int>& copy_starts, const In<int>& copies, Visit visit) const {
    if (!exists) return;
    const Index end = copies ? get(copy_starts, 0, token + 1) : token + 1;
    for (Index copy = copies ? get(copy_starts, 0, token) : token; copy < end; copy++) {
      visit(copies ? get(copies, 0, copy) : copy);
    }
  }

  // A `direction` of -1 applies the inverse rotation.
  DEVICE void rotate(Vector (&halves)[2], const In<Activation>& cos, const In<Activation>& sin, int angle,
                     float direction) const {
    if (!exists || angle < 0) return;
    const Vector cosines = load(cos, token, angle);
    const Vector sines = load(sin, token, angle);
    EACH(i) {
      const float first = halves[0][i];
      halves[0][i] = first * cosines[i] - halves[1][i] * sines[i] * direction;
      halves[1][i] = halves[1][i] * cosines[i] + first * sines[i] * direction;
    }
  }
};

#define BOTH(half) UNROLL for (int half = 0; half < 2; half++)

DEVICE float mean_product(const Vector (&left)[2], const Vector (&right)[2], int lanes, int width) {
  return reduce_lanes(dot(left[0], right[0]) + dot(left[1], right[1]), lanes, Add()) / width;
}

// `cos` and `sin` have a column for each rotated pair, and are left out for values. `weight` is left out if heads have
// no norm. A token's rows in `output` are `copies[copy_starts[token]..copy_starts[token + 1]]`.
KERNEL(rotate_heads, 256, In<Activation> input, In<Activation> cos, In<Activation> sin, In<Activation> weight,
       float offset, float epsilon, In<int> copy_starts, In<int> copies, int head_width, int lanes,
       Out<Activation> output) {
  const HeadPart part = part_of_lane(lanes, head_width, cos.columns);
  const Index index = static_cast<Index>(blockIdx.x) * (blockDim.x / lanes) + threadIdx.x / lanes;
  const Head head(index, input.rows, input.columns / head_width, head_width);
  Vector halves[2];
  BOTH(half) halves[half] = head.read(input, head.token, part.spans[half]);

  if (weight) {
    const float scale = rsqrtf(mean_product(halves, halves, lanes, head_width) + epsilon);
    BOTH(half) {
      const Vector gain = load_gain(weight, part.spans[half].start, offset, part.spans[half].count);
      EACH(i) halves[half][i] = halves[half][i] * scale * gain[i];
    }
  }
  head.rotate(halves, cos, sin, part.angle, 1);
  head.each_copy(copy_starts, copies, [&](Index row) {
    BOTH(half) head.write(output, row, part.spans[half], halves[half]);
  });
}

// `input` is needed only with a norm. Each group of lanes stores its share of the weight's gradient as one row of
// `grad_weight`.
KERNEL(rotate_heads_backward, 256, In<Activation> input, In<Activation> cos, In<Activation> sin, In<Activation> weight,
       float offset, float epsilon, In<int> copy_starts, In<int> copies, int head_width, int lanes,
       In<Activation> grad_output, Out<Activation> grad_input, Out<float> grad_weight) {
  const HeadPart part = part_of_lane(lanes, head_width, cos.columns);
  const Index heads = grad_input.columns / head_width;
  const Index groups = blockDim.x / lanes;
  Vector grad_gain[2] = {};
  for (Index first = blockIdx.x * groups; first < grad_input.rows * heads; first += gridDim.x * groups) {
    const Head head(first + threadIdx.x / lanes, grad_input.rows, heads, head_width);
    Vector gradient[2] = {};
    head.each_copy(copy_starts, copies, [&](Index row) {
      BOTH(half) {
        const Vector of_copy = head.read(grad_output, row, part.spans[half]);
        EACH(i) gradient[half][i] += of_copy[i];
      }
    });
    head.rotate(gradient, cos, sin, part.angle, -1);

    if (weight) {
      Vector normed[2];
      BOTH(half) normed[half] = head.read(input, head.token, part.spans[half]);
      const float mean_square = mean_product(normed, normed, lanes, head_width);
      // With an epsilon of zero, a thread without a head would otherwise add NaN to the weight's gradient.
      const float scale = head.exists ? rsqrtf(mean_square + epsilon) : 0;
      BOTH(half) {
        const Vector gain = load_gain(weight, part.spans[half].start, offset, part.spans[half].count);
        EACH(i) {
          normed[half][i] *= scale;
          grad_gain[half][i] += gradient[half][i] * normed[half][i];
          gradient[half][i] *= gain[i];
        }
      }
      const float along = mean_product(gradient, normed, lanes, head_width);
      BOTH(half) EACH(i) gradient[half][i] = (gradient[half][i] - along * normed[half][i]) * scale;
    }
    BOTH(half) head.write(grad_input, head.token, part.spans[half], gradient[half]);
  }
  const Index group = blockIdx.x * groups + threadIdx.x / lanes;
  BOTH(half) store(grad_weight, group, part.spans[half].start, grad_gain[half], part.spans[half].count);
}
