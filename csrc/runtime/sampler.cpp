#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace warmline {
namespace {

constexpr float kLargestLogit = 1e30f;  // keeps adjusted logits finite

// SplitMix64's output function.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Uniform in (0, 1), and a pure function of seed, position and token.
class Noise {
 public:
  Noise(uint64_t seed, size_t position) : key_(mix(mix(seed + kGolden) + position * kGolden)) {}
  double operator()(int32_t token) const {
    return (int64_t(mix(key_ + token * kGolden) >> 12) + 0.5) * 0x1p-52;
  }

 private:
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  uint64_t key_;
};

// The exponential race, which is the Gumbel-max trick: each token draws an exponential time,
// divided by its weight, and the least wins. That samples in proportion to weight, in any order of
// tokens.
int32_t race(std::span<const int32_t> tokens, const float* weights, Noise noise) {
  int32_t winner = tokens[0];
  double record = INFINITY;
  for (const int32_t token : tokens) {
    const double uniform = noise(token);
    if (!(uniform < record * weights[token])) continue;  // -log(1 - u) is at least u
    const double time = -std::log1p(-uniform) / weights[token];
    if (time < record) record = time, winner = token;
  }
  return winner;
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, const float* logits, int vocabulary, float* scratch,
                 Pool* pool)
    : kernels_(kernels),
      logits_(logits),
      pool_(pool),
      vocabulary_(vocabulary),
      slice_(std::max(kLeastSlice, round_up(ceil_div(vocabulary, kMostSlices), kLanes))),
      slices_(ceil_div(vocabulary, slice_)),
      adjusted_(scratch),
      weights_(scratch + vocabulary),
      tokens_(reinterpret_cast<int32_t*>(scratch + 2 * vocabulary)) {
  peak_ = find_peak(logits);
}

// Calls task(i, first token, end) for `count` runs of slices.
template <class Task>
void Sampler::for_slices(int count, const Task& task) {
  const auto start = [&](int i) { return std::min(slices_ * i / count * slice_, vocabulary_); };
  const auto run = [&](int i, int) { task(i, start(i), start(i + 1)); };
  if (pool_) return pool_->run(count, run);
  for (int i = 0; i < count; i++) run(i, 0);
}

float Sampler::find_peak(const float* logits) {
  for_slices(slices_, [&](int slice, int first, int end) {
    slice_peaks_[slice] = kernels_.peak(logits + first, end - first);
  });
  return kernels_.peak(slice_peaks_, slices_);
}

// Of the logits that `find_peak` saw last.
int32_t Sampler::first_at(float peak, const float* logits) const {
  const int slice = std::find(slice_peaks_, slice_peaks_ + slices_ - 1, peak) - slice_peaks_;
  return std::find(logits + slice * slice_, logits + vocabulary_ - 1, peak) - logits;
}

// Filters by min_p, then top_k, then top_p. The likeliest token has weight 1.
int32_t Sampler::sample(const Sampling& s, int position, const int32_t* earlier,
                        const uint8_t* mask) {
  const float* logits = adjust(s, position, earlier, mask);
  const float peak = logits == logits_ ? peak_ : find_peak(logits);
  if (s.temperature == 0) return first_at(peak, logits);

  const auto weigh = [&](int first, int end) {
    return kernels_.exponentiate(logits + first, peak, 1 / s.temperature, end - first,
                                 weights_ + first);
  };
  const int top_k = s.top_k > 0 && s.top_k < vocabulary_ ? s.top_k : 0;
  const bool only_top_p = s.top_p < 1 && !top_k && s.min_p == 0, is_ranked = top_k || s.top_p < 1;
  const float total = only_top_p ? weigh(0, vocabulary_) : 0;  // a sum, so not sliced
  // Tokens below this floor weigh less together than top_p leaves out, so need not be sorted.
  const float floor = only_top_p ? (1 - s.top_p) * total / vocabulary_ / 2 : s.min_p;
  const Noise noise(s.seed, position);

  std::span<int32_t> finalists[kMostSlices];
  // Each slice fills a heap of its own for top_k, so more slices than threads only add work.
  const int lists = top_k ? std::min(slices_, pool_ ? pool_->size() : 1) : slices_;
  for_slices(lists, [&](int slice, int first, int end) {
    if (!only_top_p) weigh(first, end);
    std::span<int32_t> tokens = shortlist(first, end, floor, top_k, logits);
    if (!is_ranked && !tokens.empty()) {
      tokens[0] = race(tokens, weights_, noise);
      tokens = tokens.first(1);
    }
    finalists[slice] = tokens;
  });
  size_t count = 0;
  for (const auto tokens : std::span(finalists, lists))
    for (const int32_t token : tokens) tokens_[count++] = token;
  if (!count) return vocabulary_ - 1;

  std::span tokens(tokens_, count);
  if (top_k) count = std::min<size_t>(count, top_k);
  if (is_ranked) sort_first(tokens, count, logits);
  tokens = tokens.first(count);
  if (s.top_p < 1) {
    double mass = total;
    if (!only_top_p)
      for (const int32_t token : tokens) mass += weights_[token];
    tokens = nucleus(tokens, s.top_p * mass);
  }
  return race(tokens, weights_, noise);
}

// The logits after biases, penalties and bans.
const float* Sampler::adjust(const Sampling& s, int position, const int32_t* earlier,
                             const uint8_t* mask) {
  const bool penalised = s.has_penalties(), too_short = position < s.min_length;
  if (!penalised && !too_short && s.bias_tokens.empty() && !mask) return logits_;

  std::copy_n(logits_, vocabulary_, adjusted_);
  const auto set = [&](int32_t token, float logit) {
    adjusted_[token] = std::clamp(logit, -kLargestLogit, kLargestLogit);
  };
  for (size_t i = 0; i < s.bias_tokens.size(); i++)
    set(s.bias_tokens[i], adjusted_[s.bias_tokens[i]] + s.biases[i]);

  if (penalised) {
    const std::span history(earlier, position);
    int32_t* counts = tokens_;  // of generated tokens; -1 once a token has been penalised
    for (const int32_t token : history) counts[token] = 0;
    for (size_t i = s.prompt_length; i < history.size(); i++) counts[history[i]]++;
    for (const int32_t token : history) {
      const int count = std::exchange(counts[token], -1);
      if (count < 0) continue;
      float logit = adjusted_[token];
      logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
      set(token, count ? logit - count * s.frequency_penalty - s.presence_penalty : logit);
    }
  }
  if (too_short)
    for (const int32_t token : s.stop_tokens) adjusted_[token] = -2 * kLargestLogit;
  // Below the ban on stopping, so that a grammar that allows nothing else can still end.
  if (mask)
    for (int32_t token = 0; token < vocabulary_; token++)
      if (!(mask[token / 8] >> token % 8 & 1)) adjusted_[token] = -3 * kLargestLogit;
  return adjusted_;
}

// The tokens of a slice that weigh at least `floor`, and of those the `top_k` unless that is 0.
std::span<int32_t> Sampler::shortlist(int first, int end, float floor, int top_k,
                                      const float* logits) {
  int32_t* kept = tokens_ + first;
  int count = 0;
  for (int32_t token = first; token < end; token++) {
    kept[count] = token;
    count += weights_[token] >= floor;
  }
  const std::span tokens(kept, count);
  if (!top_k || count <= top_k) return tokens;
  sort_first(tokens, top_k, logits);
  return tokens.first(top_k);
}

// The fewest leading tokens that weigh `top_mass` together.
std::span<int32_t> Sampler::nucleus(std::span<int32_t> sorted, double top_mass) const {
  size_t kept = 1;
  for (double sum = weights_[sorted[0]]; kept < sorted.size() && sum < top_mass; kept++)
    sum += weights_[sorted[kept]];
  return sorted.first(kept);
}

// Brings the `count` likeliest tokens to the front, in order. Ties go to the lower id.
void Sampler::sort_first(std::span<int32_t> tokens, size_t count, const float* logits) const {
  const auto likelier = [=](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  if (count < tokens.size())
    std::partial_sort(tokens.begin(), tokens.begin() + count, tokens.end(), likelier);
  else
    std::sort(tokens.begin(), tokens.end(), likelier);
}

void Sampler::score(int32_t token, Score& score) {
  const float log_total =
      std::log(double(kernels_.exponentiate(logits_, peak_, 1, vocabulary_, weights_)));
  const float logit = logits_[token];
  score.rank =
      1 + std::count_if(logits_, logits_ + token, [=](float x) { return x >= logit; }) +
      std::count_if(logits_ + token, logits_ + vocabulary_, [=](float x) { return x > logit; });
  score.tokens[0] = token;
  if (const size_t count = score.tokens.size() - 1) {
    std::iota(tokens_, tokens_ + vocabulary_, 0);
    sort_first({tokens_, size_t(vocabulary_)}, count, logits_);
    std::copy_n(tokens_, count, score.tokens.begin() + 1);
  }
  for (size_t i = 0; i < score.tokens.size(); i++)
    score.logprobs[i] = logits_[score.tokens[i]] - peak_ - log_total;
}

}  // namespace warmline
