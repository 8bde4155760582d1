// The contracts of the Triton kernels of a decoding step.
#include <algorithm>
#include <cmath>

#include "contract.h"

namespace sim {
namespace {

constexpr int kPageTokens = 16;
constexpr int kQueryHeadsInABlock = 16;
constexpr int kMostSplits = 32;
constexpr int kMergedColumns = 128;

// How a sequence is split is not part of the contract, so this gives the first two splits a half each.
template <class T>
void paged_attention(const Launch& launch, T* query, T* keys, T* values, int* pages, int* starts, int* ends,
                     float* split_outputs, float* split_log_sums, int table_width, int key_heads, int group,
                     int head_vectors, float scale, float soft_cap) {
  const int head_dim = 8 * head_vectors, heads = key_heads * group, splits = launch.grid.y;
  const int blocks_of_a_sequence = key_heads * ceil_div(group, kQueryHeadsInABlock);
  if (launch.grid.x % blocks_of_a_sequence != 0 || head_dim > launch.variant) fatal("paged_attention misses some heads");
  const int64_t sequences = launch.grid.x / blocks_of_a_sequence, width = key_heads * head_dim;
  const T* all_queries = launch.read(query, sequences * heads * head_dim);
  const int *all_starts = launch.read(starts, sequences), *all_ends = launch.read(ends, sequences);
  float* outputs = launch.write(split_outputs, sequences * heads * splits, head_dim);
  float* log_sums = launch.write(split_log_sums, sequences * heads, splits);
  std::fill_n(log_sums, sequences * heads * splits, -INFINITY);

  for (int64_t sequence = 0; sequence < sequences; sequence++) {
    const int start = all_starts[sequence], end = all_ends[sequence];
    if (start < 0 || start >= end || end > table_width * kPageTokens) fatal("paged_attention leaves its page table");
    const int* table = launch.read(pages + sequence * table_width, ceil_div(end, kPageTokens));
    std::vector<const T*> key_rows, value_rows;
    for (int token = start, count; token < end; token += count) {
      count = std::min(end - token, kPageTokens - token % kPageTokens);
      const int64_t offset = (int64_t{table[token / kPageTokens]} * kPageTokens + token % kPageTokens) * width;
      const T *own_keys = launch.read(keys + offset, count * width), *own_values = launch.read(values + offset, count * width);
      for (int row = 0; row < count; row++) {
        key_rows.push_back(own_keys + row * width);
        value_rows.push_back(own_values + row * width);
      }
    }

    const int tokens = end - start, length = ceil_div(tokens, std::min(splits, 2));
    for (int64_t head = sequence * heads; head < (sequence + 1) * heads; head++) {
      const int column = head % heads / group * head_dim;
      for (int split = 0; split * length < tokens; split++) {
        std::vector<float> scores;
        for (int token = split * length; token < std::min(tokens, (split + 1) * length); token++) {
          float score = 0;
          for (int at = 0; at < head_dim; at++) score += float(all_queries[head * head_dim + at]) * float(key_rows[token][column + at]);
          scores.push_back(soft_cap > 0 ? soft_cap * std::tanh(score * scale / soft_cap) : score * scale);
        }
        const float largest = *std::max_element(scores.begin(), scores.end());
        float total = 0;
        for (float& score : scores) total += score = std::exp(score - largest);
        float* output = outputs + (head * splits + split) * head_dim;
        std::fill_n(output, head_dim, 0);
        for (size_t index = 0; index < scores.size(); index++) {
          // The weights enter the tensor cores in the values' dtype.
          const float weight = float(T(scores[index])) / total;
          for (int at = 0; at < head_dim; at++) output[at] += weight * float(value_rows[split * length + index][column + at]);
        }
        log_sums[head * splits + split] = largest + std::log(total);
      }
    }
  }
}

template <class T>
void merge_splits(const Launch& launch, float* split_outputs, float* split_log_sums, float* sinks, T* output, int splits,
                  int head_vectors, int sink_count) {
  const int64_t head_dim = 8 * head_vectors, heads = launch.grid.x;
  if (splits > kMostSplits || launch.grid.y * kMergedColumns < head_dim) fatal("merge_splits misses some values");
  const float* parts = launch.read(split_outputs, heads * splits * head_dim);
  const float* all_sinks = sink_count > 0 ? launch.read(sinks, sink_count) : nullptr;
  const float* log_sums = launch.read(split_log_sums, heads * splits);
  T* merged = launch.write(output, heads, head_dim);
  for (int64_t head = 0; head < heads; head++, log_sums += splits) {
    const float sink = all_sinks ? all_sinks[head % sink_count] : -INFINITY;
    const float largest = std::max(sink, *std::max_element(log_sums, log_sums + splits));
    float total = std::exp(sink - largest);
    std::vector<float> sums(head_dim);
    for (int split = 0; split < splits; split++) {
      if (log_sums[split] == -INFINITY) continue;
      const float weight = std::exp(log_sums[split] - largest);
      total += weight;
      for (int at = 0; at < head_dim; at++) sums[at] += weight * parts[(head * splits + split) * head_dim + at];
    }
    for (int at = 0; at < head_dim; at++) merged[head * head_dim + at] = sums[at] / total;
  }
}

template <class T>
bool add_all(const std::string& dtype) {
  for (const int columns : {64, 128, 256, 512}) {
    add_contract("attention", "paged_attention", std::to_string(columns) + '_' + dtype, paged_attention<T>, columns);
  }
  add_contract("attention", "merge_splits", dtype, merge_splits<T>);
  return true;
}

const bool are_registered = add_all<bf16>("bf16") && add_all<float>("fp32");

}  // namespace
}  // namespace sim
