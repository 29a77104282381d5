#include "runtime/replay.h"

#include <cmath>
#include <utility>

#include "runtime/communicator.h"

namespace warmline {
namespace {

constexpr int kThreadsToShareSampling = 8;  // for each row

Limits limits_of(const std::vector<Stage>& stages) {
  Limits limits;
  for (const Stage& stage : stages) limits = combine(limits, stage.limits);
  return limits;
}

bool all_below(const std::vector<int32_t>& ids, int end) {
  return std::all_of(ids.begin(), ids.end(), [=](int32_t id) { return id >= 0 && id < end; });
}

void check_placements(const Sequence& s, const Limits& limits) {
  require(!s.placements.data || s.placements.width * sizeof(int32_t) == sizeof(Placement),
          "a placement has the wrong width");
  for (int position = s.start; const Placement* p = s.placement(position); position++)
    require(p->embedding < s.embeddings.rows && 0 <= p->token && p->token < limits.tokens &&
                position <= p->last_seen && p->last_seen < s.end,
            "an image token is outside its step");
}

void place(const Sequence& s, Batch::Row& row) {
  row.axes.fill(row.position + s.position_offset);
  const Placement* p = s.placement(row.position);
  if (!p) return;
  row.token = p->token;
  std::ranges::copy(p->axes, row.axes.begin());
  row.seen_ahead = p->last_seen - row.position;
  if (p->embedding >= 0) row.embedding = {s.embeddings[p->embedding], size_t(s.embeddings.width)};
}

// Kernels trust their arguments, so all that reaches them is checked here.
void check(const std::vector<Sequence>& sequences, const Limits& limits) {
  int64_t rows = 0;
  for (const Sequence& s : sequences) {
    require(0 <= s.first_position && s.first_position <= s.start && s.start < s.end &&
                s.first_position + s.tokens.size() < INT_MAX && s.end <= s.length() && s.limit >= 0,
            "a sequence's pending positions are not among its tokens");
    require(s.first_position == 0 || !s.sampling.has_penalties(), "penalties need every token");
    require(s.drafts == 0 || (s.drafts > 0 && s.start < s.known() && s.end == s.length()),
            "a draft must follow a pending token, and be computed whole");
    const int64_t positions = int64_t(s.end) + std::max(s.limit - 1 - s.drafts, 0);
    require(s.start >= limits.first_position && positions <= limits.positions,
            "a sequence is outside the model's positions");
    for (int group = 0; group < kCacheGroups; group++) {
      const std::vector<int32_t>& table = s.block_tables[group];
      require(limits.blocks[group] == INT_MAX || positions <= int64_t(table.size()) * kBlockTokens,
              "a sequence has too few blocks");
      require(all_below(table, limits.blocks[group]), "a block is outside the cache");
    }
    require(all_below(s.tokens, limits.tokens) &&
                all_below(s.sampling.stop_tokens, limits.tokens) &&
                all_below(s.sampling.bias_tokens, limits.tokens),
            "a token is outside the vocabulary");
    require(s.sampling.biases.size() == s.sampling.bias_tokens.size(), "a bias has no token");
    require(s.masks.empty() || s.mask_bytes() * 8 >= size_t(limits.tokens),
            "a mask is shorter than the vocabulary");
    check_placements(s, limits);
    rows += s.end - s.start;
  }
  require(rows <= limits.rows, "a step has more rows than the buffers");
}

bool is_returned(GraphOutput output, const Sequence& s, int position) {
  if (s.pooled_from < 0) return false;
  if (output == GraphOutput::every_row) return position >= s.pooled_from;
  return position == (output == GraphOutput::first_row ? s.pooled_from : s.known() - 1);
}

}  // namespace

Graph::Graph(std::vector<Stage> body, std::vector<Stage> tail, Input result, GraphOutput output)
    : body(body),
      tail(tail),
      result(result),
      output(output),
      body_limits(limits_of(body)),
      tail_limits(limits_of(tail)),
      seconds(body.size() + tail.size() + 1) {
  tail_limits.fit_rows(result);
  require(result.rows > 0 && result.width > 0 && tail_limits.rows > 0, "there is no result");
  require(result.width < kMaxOutputs, "the vocabulary is too large");
  const int rows = body_limits.rows;
  body_limits = combine(body_limits, tail_limits);
  body_limits.rows = std::min(rows, body_limits.sources);
  if (output != GraphOutput::logits) return;
  require(result.width <= body_limits.tokens, "a sampled token would have no embedding");
  body_limits.tokens = result.width;
  body_limits.need_scratch(Sampler::scratch_floats(result.width));
}

void Replay::run(const Graph& graph, std::vector<Sequence>& sequences, int rounds, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  check(sequences, graph.body_limits);
  context.reserve_scratch(graph.body_limits.scratch_floats);
  for (Sequence& s : sequences) s.tokens.reserve(s.tokens.size() + std::clamp(rounds, 0, s.limit));

  for (int round = 0; round < rounds; round++) {
    gather_rows(sequences);
    if (batch_.rows.empty()) break;
    find_logit_rows(sequences, graph);
    lap();
    run_stages(graph.body, batch_, graph.seconds.data());
    for (size_t done = 0, most = graph.tail_limits.rows; done < logit_rows_.size(); done += most)
      read_logits(graph,
                  std::span(logit_rows_).subspan(done, std::min(most, logit_rows_.size() - done)));
    advance(sequences);
    if (round + 1 == rounds) break;  // leaving an interrupt for a step that it can shorten
    const bool is_time =
        interrupted_.exchange(false) || std::chrono::steady_clock::now() >= deadline;
    if (context.communicator ? context.communicator->any(is_time) : is_time) break;
  }
}

void Replay::run_stages(const std::vector<Stage>& stages, const Batch& batch, double* seconds) {
  for (const Stage& stage : stages) {
    stage.run(context, batch);
    *seconds++ += lap();
  }
}

double Replay::lap() {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(lap_started_, now);
  if (context.pool.observer) context.pool.observer(0, taken.count());
  return taken.count();
}

void Replay::apply(const Stage& stage, std::vector<Sequence>& sequences) {
  Limits limits = stage.limits;
  limits.rows = std::min(limits.rows, limits.sources);
  check(sequences, limits);
  context.reserve_scratch(limits.scratch_floats);
  gather_rows(sequences);
  if (!batch_.rows.empty()) stage.run(context, batch_);
}

void Replay::gather_rows(std::vector<Sequence>& sequences) {
  batch_.rows.clear();
  batch_.spans.clear();
  for (const Sequence& s : sequences) {
    if (s.start == s.end) continue;
    batch_.spans.push_back({int(batch_.rows.size()), s.end - s.start});
    ByGroup<const int32_t*> tables;
    for (int group = 0; group < kCacheGroups; group++) tables[group] = s.block_tables[group].data();
    for (int position = s.start; position < s.end; position++) {
      batch_.rows.push_back({s.token_at(position), position, int(batch_.rows.size()), s.adapter,
                             tables, position >= s.second_segment, position >= s.pooled_from});
      place(s, batch_.rows.back());
    }
  }
}

void Replay::find_logit_rows(std::vector<Sequence>& sequences, const Graph& graph) {
  const int vocabulary = graph.result.width;
  logit_rows_.clear();
  int row = 0;
  for (Sequence& s : sequences)
    for (int position = s.start; position < s.end; position++, row++) {
      if (s.pooled_from >= 0 || graph.output != GraphOutput::logits) {
        if (is_returned(graph.output, s, position))
          logit_rows_.push_back({&s, row, -1, /*samples=*/false, /*is_returned=*/true});
        continue;
      }
      const bool samples = position + 1 >= s.known();
      const bool scored = s.prompt_logprobs >= 0 && position >= s.scored_from &&
                          position + 1 < s.sampling.prompt_length;
      if (samples ? position + 1 - s.known() >= s.limit : !scored) continue;
      const int count = std::min(samples ? s.logprobs : s.prompt_logprobs, vocabulary);
      std::vector<Score>& scores = samples ? s.scores : s.prompt_scores;
      logit_rows_.push_back({&s, row, count < 0 ? -1 : int(scores.size()), samples});
      if (count >= 0)
        scores.push_back({0, std::vector<int32_t>(count + 1), std::vector<float>(count + 1)});
    }
}

void Replay::read_logits(const Graph& graph, std::span<LogitRow> rows) {
  selected_.rows.clear();
  selected_.spans.clear();
  for (const LogitRow& row : rows) {
    selected_.spans.push_back({int(selected_.rows.size()), 1});
    selected_.rows.push_back(batch_.rows[row.index]);
  }
  run_stages(graph.tail, selected_, &graph.seconds[graph.body.size()]);

  const Input& result = graph.result;
  size_t returned = 0;
  for (size_t i = 0; i < rows.size(); i++) {
    if (!rows[i].is_returned) continue;
    std::vector<float>& vectors = rows[i].sequence->vectors;
    vectors.insert(vectors.end(), result[i], result[i] + result.width);
    rows[i].token = std::isnan(context.kernels.peak(result[i], result.width)) ? -1 : 0;
    returned++;
  }
  if (returned == rows.size()) return;

  const auto sample = [&](int i, int thread, Pool* helpers) {
    LogitRow& row = rows[i];
    if (row.is_returned) return;
    Sequence& s = *row.sequence;
    Sampler sampler(context.kernels, result[i], result.width, context.scratch(thread), helpers);
    if (!sampler.is_finite()) return;
    const int next = selected_.rows[i].position + 1;
    if (row.samples) {
      const uint8_t* mask =
          s.masks.empty() ? nullptr : &s.masks[(next - s.known()) * s.mask_bytes()];
      row.token = sampler.sample(s.sampling, next, s.tokens.data(), mask);
    } else {
      row.token = s.token_at(next);
    }
    if (row.score >= 0)
      sampler.score(row.token, (row.samples ? s.scores : s.prompt_scores)[row.score]);
  };
  // A row takes a few barriers if threads share it, which pays only where most would be idle.
  const int count = rows.size();
  if (count == 1 || kThreadsToShareSampling * count <= context.pool.size())
    for (int i = 0; i < count; i++) sample(i, 0, &context.pool);
  else
    context.pool.run(count, [&](int i, int thread) { sample(i, thread, nullptr); });
  graph.seconds.back() += lap();
}

void Replay::advance(std::vector<Sequence>& sequences) {
  for (Sequence& s : sequences) s.start = s.end;
  for (auto first = logit_rows_.begin(), end = first; first != logit_rows_.end(); first = end) {
    while (end != logit_rows_.end() && end->sequence == first->sequence) end++;
    for (; first != end && !first->samples; first++) first->sequence->failed |= first->token < 0;
    if (first != end && !first->sequence->failed) verify({first, end});
  }
}

// Speculative decoding's verification. The target has sampled a token after each draft token, with
// the random numbers that plain decoding would use there. Draft tokens are accepted while they
// equal those samples, and the first sample that differs (or the bonus one after the last) is kept
// too, so the output is exactly that of plain decoding, which is the case of no draft tokens.
void Replay::verify(std::span<const LogitRow> samples) {
  Sequence& s = *samples[0].sequence;
  const std::vector<int32_t>& stops = s.sampling.stop_tokens;
  size_t kept = s.known() - s.first_position;
  bool goes_on = false;
  for (const LogitRow& row : samples) {
    if ((s.failed = row.token < 0)) break;
    const bool is_accepted = kept < s.tokens.size() && s.tokens[kept] == row.token;
    if (kept == s.tokens.size()) s.tokens.push_back(row.token);
    s.tokens[kept++] = row.token;
    s.sampled++;
    goes_on = --s.limit > 0 && std::find(stops.begin(), stops.end(), row.token) == stops.end();
    if (!goes_on || !is_accepted) break;
  }
  s.tokens.resize(kept);
  s.scores.resize(std::min<size_t>(s.scores.size(), s.sampled));
  s.drafts = 0;
  s.masks.clear();
  s.end = s.length();
  s.start = s.end - (goes_on && !s.failed);
}

}  // namespace warmline
