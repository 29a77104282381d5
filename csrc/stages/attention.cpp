// Appends the batch's keys and values to the paged KV cache, and shares attention out to threads:
// by KV head and tile of queries, or split-KV when those are too few.
#include "stages/stages.h"

namespace warmline::stages {
namespace {

constexpr int kStoreRows = 4 * kBlockTokens;    // per task that only stores
constexpr size_t kMostPartialFloats = 8 << 20;  // floats

struct Attention {
  // Some queries of one KV head.
  struct Tile {
    HeadCache cache;
    Queries queries;
    size_t partials = 0;  // with split-KV, the offset of its partial results
  };
  struct Split {
    const Tile* tile;
    int first_segment, end_segment;
  };

  Input queries, keys, values;
  int head_size, heads;
  float scale;
  int window, lag;
  State cache;
  CacheFormat format;
  Output y;
  float soft_cap = 0;
  Input sinks = {};
  bool sees_images = false;  // an image's tokens attend to each other in both directions
  Input rope_queries = {};   // of latent attention, whose `keys` are RoPE keys and `values` latents
  // Kept, so that a round allocates nothing.
  std::vector<Tile> tiles = {};
  std::vector<Split> splits = {};
  std::vector<Batch::Span> runs = {};

  int group() const { return queries.width / head_size / heads; }

  const AttentionKernels& kernels_of(const Context& context) const {
    return (rope_queries.data ? context.kernels.latent_attention
                              : context.kernels.attention)[int(format)];
  }

  HeadCache head_cache(const Batch::Row& row, int head) const {
    return {cache.blocks.data + head * head_cache_bytes(head_size, format), cache.blocks.stride,
            cache.table(row), head_size, rope_queries.data ? keys.width : 0};
  }

  void store(Context& context, const Batch& batch, Batch::Span span, int head, int thread) const {
    const int column = head * head_size, end = span.first_row + span.rows;
    for (int row = span.first_row; keys.data && row < end; row++) {
      const int ahead = std::min(row + 4, end - 1);
      prefetch_floats(keys[ahead] + column, head_size);
      prefetch_floats(values[ahead] + column, head_size);
      kernels_of(context).store(head_cache(batch.rows[row], head), batch.rows[row].position - lag,
                                keys[row] + column, values[row] + column, context.scratch(thread));
    }
  }

  // A token that sees the rest of its image is a run of its own, whose causal mask is moved ahead.
  void find_tiles(const Batch& batch) {
    tiles.clear();
    const auto ahead = [&](int row) { return sees_images ? batch.rows[row].seen_ahead : 0; };
    for (const auto& [start, rows] : batch.spans)
      for (int first = start, end; first < start + rows; first = end) {
        end = first + 1;
        while (end < start + rows && !ahead(first) && !ahead(end)) end++;
        add_tiles(batch.rows[first], first, end - first, ahead(first));
      }
  }

  void add_tiles(const Batch::Row& at, int first, int rows, int ahead) {
    for (int head = 0; head < heads; head++)
      for (int row = 0, column = head * group() * head_size; row < rows * group();
           row += kQueryRows)
        tiles.push_back({head_cache(at, head),
                         {.x = queries[first] + column,
                          .x_stride = queries.stride,
                          .y = y[first] + column,
                          .y_stride = y.stride,
                          .group = group(),
                          .first_row = row,
                          .end_row = std::min(row + kQueryRows, rows * group()),
                          .first_position = at.position + ahead - lag,
                          .window = std::min(window, INT_MAX - ahead) + ahead,
                          .scale = scale,
                          .soft_cap = soft_cap,
                          .sinks = sinks.data ? sinks.data + head * group() : nullptr,
                          .rope = rope_queries[first],
                          .rope_stride = rope_queries.stride}});
  }

  // Runs end where blocks do, so that no two threads write to one.
  void store_all(Context& context, const Batch& batch) {
    runs.clear();
    for (auto [row, left] : batch.spans)
      while (keys.data && left) {
        const int rows = std::min(left, kStoreRows - (batch.rows[row].position - lag) % kStoreRows);
        runs.push_back({row, rows});
        row += rows, left -= rows;
      }
    context.pool.run(int(runs.size()) * heads, [&](int task, int thread) {
      store(context, batch, runs[task % runs.size()], task / runs.size(), thread);
    });
  }

  // Plans split-KV if few tiles over many positions would leave threads idle; else returns false.
  bool plan_splits(Context& context) {
    const size_t threads = context.pool.size();
    if (threads == 1 || tiles.size() >= 4 * threads) return false;
    splits.clear();
    size_t floats = 0, segments = 0;
    for (const Tile& tile : tiles) segments += tile.queries.segments();
    // Pairs of segments share the encoding of the queries, if there are enough to go round.
    const int step = segments >= 2 * threads || threads <= 2 * tiles.size() ? 2 : 1;
    for (Tile& tile : tiles) {
      tile.partials = floats;
      floats += size_t(tile.queries.segments()) * tile.queries.rows() * partial_floats(head_size);
      for (int first = 0; first < tile.queries.segments(); first += step)
        splits.push_back({&tile, first, std::min(first + step, tile.queries.segments())});
    }
    if (splits.size() < 2 * tiles.size() || floats > kMostPartialFloats) return false;
    if (floats > context.shared_scratch.size()) context.shared_scratch.resize(2 * floats);
    return true;
  }

  void attend_split_kv(Context& context, const AttentionKernels& kernels) const {
    float* partials = context.shared_scratch.data();
    context.pool.run(int(splits.size()), [&](int task, int thread) {
      const auto& [tile, first, end] = splits[task];
      kernels.attend_split(tile->cache, tile->queries, first, end, partials + tile->partials,
                           context.scratch(thread));
    });
    context.pool.run(int(tiles.size()), [&](int task, int thread) {
      kernels.merge_splits(head_size, tiles[task].queries, partials + tiles[task].partials,
                           context.scratch(thread));
    });
  }

  void operator()(Context& context, const Batch& batch) {
    const AttentionKernels& kernels = kernels_of(context);
    const size_t stores = batch.spans.size() * heads;
    find_tiles(batch);
    const bool is_split = plan_splits(context);
    // A task that has all of a KV head's queries stores its keys too, which saves decoding a
    // barrier and a trip through another core's cache.
    const bool is_fused = tiles.size() == stores && !is_split;
    if (!is_fused) store_all(context, batch);
    if (is_split) return attend_split_kv(context, kernels);
    context.pool.run(int(tiles.size()), [&](int task, int thread) {
      if (is_fused) store(context, batch, batch.spans[task / heads], task % heads, thread);
      kernels.attend(tiles[task].cache, tiles[task].queries, context.scratch(thread));
    });
  }
};

}  // namespace

Stage attention(Input queries, Input keys, Input values, int head_size, float scale, int window,
                int lag, State cache, CacheFormat format, Output y, float soft_cap, Input sinks,
                bool sees_images) {
  require(head_size > 0 && head_size <= 4096 && scale > 0 && window > 0 && lag >= 0,
          "odd attention");
  const int heads = cache.blocks.width / head_cache_bytes(head_size, format);
  require(heads > 0 && (!keys.data || keys.width == heads * head_size) &&
              values.width == keys.width && queries.width > 0 &&
              queries.width % (heads * head_size) == 0 && y.width == queries.width &&
              (!sinks.data || sinks.width == queries.width / head_size),
          "attention's arrays don't match");
  Limits limits = cache.limits();
  limits.first_position = lag;
  limits.need_scratch(attention_scratch_floats(head_size));
  limits.fit_rows(queries, keys, values, y);
  return {limits, Attention{queries, keys, values, head_size, heads, scale, window, lag, cache,
                            format, y, soft_cap, sinks, sees_images}};
}

Stage latent_attention(Input queries, Input rope_queries, Input latents, Input rope_keys,
                       float scale, int lag, State cache, CacheFormat format, Output y) {
  const int size = latents.width, rope_size = rope_keys.width;
  require(size > 0 && size <= 4096 && rope_size > 0 && rope_size <= 4096 && scale > 0 && lag >= 0,
          "odd latent attention");
  require(queries.width > 0 && queries.width % size == 0 && y.width == queries.width &&
              rope_queries.width == int64_t(queries.width / size) * rope_size &&
              cache.blocks.width == latent_cache_bytes(size, rope_size, format),
          "latent attention's arrays don't match");
  Limits limits = cache.limits();
  limits.first_position = lag;
  limits.need_scratch(latent_scratch_floats(size, rope_size));
  limits.fit_rows(queries, rope_queries, latents, rope_keys, y);
  return {limits, Attention{.queries = queries,
                            .keys = rope_keys,
                            .values = latents,
                            .head_size = size,
                            .heads = 1,
                            .scale = scale,
                            .window = INT_MAX,
                            .lag = lag,
                            .cache = cache,
                            .format = format,
                            .y = y,
                            .rope_queries = rope_queries}};
}

}  // namespace warmline::stages
