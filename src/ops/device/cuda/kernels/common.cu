// The types and helpers that all kernels share. The files of this folder are compiled as one program, in which DTYPE
// is `bf16` or `fp32`. They include no header, so that no CUDA toolkit is needed.
//
// The simulated GPU compiles the same files as host C++. It supports a grid of two dimensions, a block of one, static
// shared memory, `__syncthreads`, and `__shfl_xor_sync` over a whole warp.

#define JOIN_TOKENS(name, dtype) name##_##dtype
#define WITH_DTYPE(name, dtype) JOIN_TOKENS(name, dtype)

#ifdef __CUDACC_RTC__
#define KERNEL(name, max_threads, ...) \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) WITH_DTYPE(name, DTYPE)(__VA_ARGS__)
#define CHECK_ACCESS(view, row, column, count)
#define UNROLL _Pragma("unroll")
#endif

#define DEVICE __device__ __forceinline__

struct bf16 {
  unsigned short bits;
};
using fp32 = float;
using Activation = DTYPE;
// A large tensor has more elements than 32 bits can count.
using Index = long long;

constexpr int kWarp = 32;
// A thread works on this many consecutive elements, which is one 16-byte load in bf16.
constexpr int kVector = 8;

// A matrix whose rows are dense and `stride` elements apart. An optional argument that is left out has no data.
template <class T, bool kReads, bool kWrites>
struct View {
  T* data;
  Index rows, columns, stride;

  DEVICE explicit operator bool() const { return data != nullptr; }
};

template <class T>
using In = View<T, true, false>;
template <class T>
using Out = View<T, false, true>;
template <class T>
using InOut = View<T, true, true>;

// Kernels compute in fp32, and round only what they store.
struct Vector {
  float values[kVector];

  DEVICE float& operator[](int index) { return values[index]; }
  DEVICE float operator[](int index) const { return values[index]; }
};

#define EACH(index) UNROLL for (int index = 0; index < kVector; index++)

struct alignas(16) Words {
  unsigned values[4];
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(unsigned{value.bits} << 16); }

// Rounds two values to the nearest bf16, with ties to even, and packs them into one word.
DEVICE unsigned round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

DEVICE void narrow(float value, float* to) { *to = value; }
DEVICE void narrow(float value, bf16* to) { to->bits = static_cast<unsigned short>(round_pair(value, 0)); }

DEVICE void load_aligned(const bf16* from, Vector& vector) {
  const Words words = *reinterpret_cast<const Words*>(from);
  EACH(i) vector[i] = __uint_as_float(i % 2 == 0 ? words.values[i / 2] << 16 : words.values[i / 2] & 0xffff0000u);
}

DEVICE void load_aligned(const float* from, Vector& vector) {
  const Words words[2] = {reinterpret_cast<const Words*>(from)[0], reinterpret_cast<const Words*>(from)[1]};
  EACH(i) vector[i] = __uint_as_float(words[i / 4].values[i % 4]);
}

DEVICE void store_aligned(const Vector& vector, bf16* to) {
  Words words;
  UNROLL for (int i = 0; i < 4; i++) words.values[i] = round_pair(vector[2 * i], vector[2 * i + 1]);
  *reinterpret_cast<Words*>(to) = words;
}

DEVICE void store_aligned(const Vector& vector, float* to) {
  Words words[2];
  EACH(i) words[i / 4].values[i % 4] = __float_as_uint(vector[i]);
  reinterpret_cast<Words*>(to)[0] = words[0];
  reinterpret_cast<Words*>(to)[1] = words[1];
}

DEVICE bool is_aligned(const void* address) { return reinterpret_cast<unsigned long long>(address) % 16 == 0; }

// Returns how many elements of a vector lie both within `count` and before the end of the row.
DEVICE int elements_within(Index columns_left, int count) {
  count = count < kVector ? count : kVector;
  return columns_left < count ? static_cast<int>(columns_left < 0 ? 0 : columns_left) : count;
}

// Loads up to `count` elements of a row. Elements past the count or past the row's end are zero, as is all of a view
// that is left out.
template <class T, bool kWrites>
DEVICE Vector load(const View<T, true, kWrites>& view, Index row, Index column, int count = kVector) {
  Vector vector{};
  count = elements_within(view.columns - column, count);
  if (count <= 0) return vector;
  CHECK_ACCESS(view, row, column, count);
  const T* from = view.data + row * view.stride + column;
  if (count == kVector && is_aligned(from)) {
    load_aligned(from, vector);
  } else {
    EACH(i) if (i < count) vector[i] = widen(from[i]);
  }
  return vector;
}

// Stores the elements that `load` would read.
template <class T, bool kReads>
DEVICE void store(const View<T, kReads, true>& view, Index row, Index column, const Vector& vector,
                  int count = kVector) {
  count = elements_within(view.columns - column, count);
  if (count <= 0) return;
  CHECK_ACCESS(view, row, column, count);
  T* to = view.data + row * view.stride + column;
  if (count == kVector && is_aligned(to)) {
    store_aligned(vector, to);
  } else {
    EACH(i) if (i < count) narrow(vector[i], to + i);
  }
}

template <class T>
DEVICE T get(const In<T>& view, Index row, Index column) {
  CHECK_ACCESS(view, row, column, 1);
  return view.data[row * view.stride + column];
}

template <class T, class Value>
DEVICE void set(const Out<T>& view, Index row, Index column, Value value) {
  CHECK_ACCESS(view, row, column, 1);
  view.data[row * view.stride + column] = static_cast<T>(value);
}

// Returns this thread's first column in a grid whose first dimension is the row.
DEVICE Index column_in_tile() { return (static_cast<Index>(blockIdx.y) * blockDim.x + threadIdx.x) * kVector; }

DEVICE float dot(const Vector& left, const Vector& right) {
  float sum = 0;
  EACH(i) sum += left[i] * right[i];
  return sum;
}

struct Add {
  DEVICE float operator()(float left, float right) const { return left + right; }
};

struct Max {
  DEVICE float operator()(float left, float right) const { return fmaxf(left, right); }
};

// Combines the values of each group of `lanes` threads, which is a power of two up to a warp. No reduction uses
// atomics, so every result is the same from run to run.
template <class Combine>
DEVICE float reduce_lanes(float value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// Combines the values of a whole block, which consists of whole warps, and gives the result to every thread.
template <class Combine>
DEVICE float reduce_block(float value, Combine combine) {
  __shared__ float of_warps[kWarp];
  value = reduce_lanes(value, kWarp, combine);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; warp++) value = combine(value, of_warps[warp]);
  // The next reduction must not overwrite these values before every warp has read them.
  __syncthreads();
  return value;
}
