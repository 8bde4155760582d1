// The dequantisation of the blocks that ops/linear/blocks.rs describes.
//
// Each row of a kernel's input holds the blocks of one row of `output`, and the grid's second dimension is the row.

constexpr int kLevels = 16;

// The values of four-bit codes.
struct Levels {
  float values[kLevels];
};

// Threads look up different levels at once, which shared memory serves in one step.
DEVICE const float* shared_levels(const Levels& levels) {
  __shared__ float table[kLevels];
  if (threadIdx.x == 0) {
    UNROLL for (int code = 0; code < kLevels; code++) table[code] = levels.values[code];
  }
  __syncthreads();
  return table;
}

#define EACH_VECTOR(output)                                                                                          \
  for (Index vector = static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x; vector * kVector < output.columns; \
       vector += static_cast<Index>(gridDim.x) * blockDim.x)

// A block is eight words of codes, and then its scale.
KERNEL(dequantize_nf4, 256, In<unsigned> words, Levels levels, Out<Activation> output) {
  const float* table = shared_levels(levels);
  EACH_VECTOR(output) {
    const Index block = vector / 8 * 9;
    const unsigned codes = get(words, blockIdx.y, block + vector % 8);
    const float scale = __uint_as_float(get(words, blockIdx.y, block + 8));
    Vector values;
    // The first value of each byte is in its high four bits.
    EACH(i) values[i] = table[codes >> 4 * (i ^ 1) & 15] * scale;
    store(output, blockIdx.y, vector * kVector, values);
  }
}

// A block is 16 bytes of codes, and then the exponent of its scale.
KERNEL(dequantize_mxfp4, 256, In<unsigned char> bytes, Levels levels, Out<Activation> output) {
  const float* table = shared_levels(levels);
  EACH_VECTOR(output) {
    const Index block = vector / 4 * 17;
    const unsigned exponent = get(bytes, blockIdx.y, block + 16);
    // The least scale, 2^-127, is a subnormal number.
    const float scale = __uint_as_float(exponent == 0 ? 1u << 22 : exponent << 23);
    Vector values;
    EACH(i) values[i] = table[get(bytes, blockIdx.y, block + vector % 4 * 4 + i / 2) >> 4 * (i % 2) & 15] * scale;
    store(output, blockIdx.y, vector * kVector, values);
  }
}

// A block is 32 words of codes, and then its scale.
KERNEL(dequantize_fp8, 256, In<unsigned> words, Levels, Out<Activation> output) {
  EACH_VECTOR(output) {
    const Index block = vector / 16 * 33;
    const float scale = __uint_as_float(get(words, blockIdx.y, block + 32));
    Vector values;
    EACH(i) {
      const unsigned code = get(words, blockIdx.y, block + vector % 16 * 2 + i / 4) >> 8 * (i % 4) & 255;
      // In fp32's fields, the bits are off only by the difference of the biases, subnormal codes included.
      const float level = __uint_as_float((code & 128) << 24 | (code & 127) << 20) * 0x1p120f;
      values[i] = (code & 127) == 127 ? __uint_as_float(0x7fc00000u) : level * scale;
    }
    store(output, blockIdx.y, vector * kVector, values);
  }
}
