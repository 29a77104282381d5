// Replays a lowered program, much as a CUDA graph is replayed. A round is one forward pass,
// sampling, and the verification of draft tokens; a step may take many rounds without returning to
// Python.
#pragma once

#include <chrono>

#include "runtime/sampler.h"
#include "stages/stages.h"

namespace warmline {

// As `Output` in program/program.py: which rows of a sequence hold its result.
enum class GraphOutput { logits, first_row, last_row, every_row };

struct Graph {
  // `body` runs on every row. `tail` runs on those whose result is read, and writes `result`.
  Graph(std::vector<Stage> body, std::vector<Stage> tail, Input result, GraphOutput);

  std::vector<Stage> body, tail;
  Input result;
  GraphOutput output;
  Limits body_limits, tail_limits;
  // Spent so far in each stage of the body, then of the tail, then in the sampler.
  mutable std::vector<double> seconds;
  mutable std::mutex in_use;  // stages keep working lists
};

// One sequence's part in a step. See engine/step.py.
struct Sequence {
  std::vector<int32_t> tokens;  // from `first_position` on; samples are appended
  int first_position;
  ByGroup<std::vector<int32_t>> block_tables;
  int start, end;                 // positions to compute in the next round
  int drafts;                     // how many of the last `tokens` are draft tokens
  int limit;                      // tokens that may still be sampled
  int scored_from;                // the first position whose known next token is scored
  int logprobs, prompt_logprobs;  // likeliest tokens to report; -1 for no scores
  int pooled_from;                // the first position to pool; -1 if its result is not returned
  int second_segment;             // the first position whose token type is 1
  Sampling sampling;
  std::vector<uint8_t> masks;  // grammar bitmasks: one per sample of the first round, or none
  const Adapter* adapter = nullptr;
  // In a prompt with images: a row for each position from `placed_from` on, as far as they go.
  View<const int32_t> placements;
  Input embeddings;
  int placed_from = 0;
  int position_offset = 0;  // of M-RoPE, for the positions after those

  const Placement* placement(int position) const {
    const int index = position - placed_from;
    return index < placements.rows ? reinterpret_cast<const Placement*>(placements[index])
                                   : nullptr;
  }

  int sampled = 0;
  std::vector<Score> prompt_scores, scores;
  std::vector<float> vectors;  // rows of the result
  bool failed = false;         // its logits or vectors were not finite

  int length() const { return first_position + int(tokens.size()); }
  int known() const { return length() - drafts; }
  int32_t token_at(int position) const { return tokens[position - first_position]; }
  size_t mask_bytes() const { return masks.size() / (drafts + 1); }
};

class Replay {
 public:
  Replay(const Kernels& kernels, int threads) : context(kernels, threads) {}

  // Ends early, between rounds, once `seconds` have passed or `interrupt` was called, on any
  // rank. Ranks sample from the same logits with the same noise, so they agree on the rest.
  void run(const Graph&, std::vector<Sequence>&, int rounds, double seconds);
  // Runs one stage on every pending row, and samples nothing.
  void apply(const Stage&, std::vector<Sequence>&);
  // Safe from any thread.
  void interrupt() { interrupted_ = true; }

  Context context;
  std::mutex in_use;

 private:
  // A row that needs the tail: to sample from, to score a prompt token, or to be returned.
  struct LogitRow {
    Sequence* sequence;
    int index;  // in the batch
    int score;  // an index into the sequence's scores of that kind, or -1
    bool samples;
    bool is_returned = false;
    int32_t token = -1;  // that comes next; stays -1 if the logits are not finite
  };

  void run_stages(const std::vector<Stage>&, const Batch&, double* seconds);
  double lap();  // which the pool's observer sees as a job of no tasks
  void gather_rows(std::vector<Sequence>&);
  void find_logit_rows(std::vector<Sequence>&, const Graph&);
  void read_logits(const Graph&, std::span<LogitRow>);
  void advance(std::vector<Sequence>&);
  static void verify(std::span<const LogitRow> samples);

  Batch batch_, selected_;
  std::vector<LogitRow> logit_rows_;
  std::chrono::steady_clock::time_point lap_started_;
  std::atomic<bool> interrupted_{false};
};

}  // namespace warmline
