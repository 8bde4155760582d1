// NF4 dequantisation. A block of 64 values is nine words: eight of codes, and then its scale.

constexpr int kWordsOfCodes = 8;
constexpr int kNf4Levels = 16;

struct Nf4Levels {
  float values[kNf4Levels];
};

// Each row of `words` holds the blocks of one row of `output`. The grid's second dimension is the row.
KERNEL(dequantize_nf4, 256, In<unsigned> words, Nf4Levels levels, Out<Activation> output) {
  // Threads look up different levels at once, which shared memory serves in one step.
  __shared__ float table[kNf4Levels];
  if (threadIdx.x == 0) {
    UNROLL for (int code = 0; code < kNf4Levels; code++) table[code] = levels.values[code];
  }
  __syncthreads();

  const Index step = static_cast<Index>(gridDim.x) * blockDim.x;
  for (Index word = static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x; word * kVector < output.columns;
       word += step) {
    const Index block_start = word / kWordsOfCodes * (kWordsOfCodes + 1);
    const unsigned codes = get(words, blockIdx.y, block_start + word % kWordsOfCodes);
    const float scale = __uint_as_float(get(words, blockIdx.y, block_start + kWordsOfCodes));
    Vector values;
    // The first value of each byte is in its high four bits.
    EACH(i) values[i] = table[codes >> 4 * (i ^ 1) & 15] * scale;
    store(output, blockIdx.y, word * kVector, values);
  }
}
