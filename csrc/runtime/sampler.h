// From one row of logits to a token and its log probabilities. Passes over the vocabulary go slice
// by slice, so that threads can share a row. The token does not depend on whether they do.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/pool.h"

namespace warmline {

struct Sampling {
  float temperature, top_p, min_p;  // a temperature of 0 is greedy
  int top_k;                        // 0 keeps every token
  uint64_t seed;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int prompt_length;
  int min_length;  // no stop token is sampled at a position below this
  std::vector<int32_t> stop_tokens, bias_tokens;
  std::vector<float> biases;

  bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty || frequency_penalty;
  }
};

// The model's own log probabilities: entry 0 is the token that came next, then the likeliest.
struct Score {
  int rank = 0;  // of entry 0, from 1
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
};

class Sampler {
 public:
  static constexpr int scratch_floats(int vocabulary) { return 3 * vocabulary; }

  // Without a pool, the calling thread does all the work.
  Sampler(const Kernels&, const float* logits, int vocabulary, float* scratch, Pool*);

  // The other methods need this to hold.
  bool is_finite() const { return peak_ == peak_; }
  // The token at `position`. Only penalties read `earlier`, which must then hold all those before
  // it. The mask has a bit for each token that may be sampled, or is null for all.
  int32_t sample(const Sampling&, int position, const int32_t* earlier, const uint8_t* mask);
  // Fills the entries that `score` has room for.
  void score(int32_t token, Score& score);

 private:
  static constexpr int kMostSlices = 64, kLeastSlice = 4096;

  template <class Task>
  void for_slices(int count, const Task& task);
  float find_peak(const float* logits);
  int32_t first_at(float peak, const float* logits) const;
  const float* adjust(const Sampling&, int position, const int32_t* earlier, const uint8_t* mask);
  std::span<int32_t> shortlist(int first, int end, float floor, int top_k, const float* logits);
  std::span<int32_t> nucleus(std::span<int32_t> sorted, double top_mass) const;
  void sort_first(std::span<int32_t> tokens, size_t count, const float* logits) const;

  const Kernels& kernels_;
  const float* logits_;
  Pool* pool_;
  int vocabulary_, slice_, slices_;
  float peak_, slice_peaks_[kMostSlices];
  float *adjusted_, *weights_;
  int32_t* tokens_;
};

}  // namespace warmline
