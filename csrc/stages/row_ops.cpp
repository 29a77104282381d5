#include "stages/row_ops.h"

#include <bit>
#include <cmath>

namespace warmline::row_ops {
namespace {

using Row = Batch::Row;

template <class... Views>
Limits rows_of(const Views&... views) {
  Limits limits;
  limits.fit_rows(views...);
  return limits;
}

template <class... Views>
void require_width(int64_t width, const Views&... views) {
  require(width > 0 && ((views.width == width) && ...), "an op's arrays differ in width");
}

template <class Byte>
Byte* kept_at(const View<Byte>& store, const Row& row, int lag) {
  const int position = row.position - lag;
  return store[row.block_tables[kFullAttention][position / kBlockTokens]] +
         position % kBlockTokens * (store.width / kBlockTokens);
}

bool holds_float32(int store_width, int64_t width) {
  require(store_width == 2 * kBlockTokens * width || store_width == 4 * kBlockTokens * width,
          "a store doesn't match its vectors");
  return store_width == 4 * kBlockTokens * width;
}

template <class Run>
RowOp by_columns(Limits limits, int width, Run run) {
  return {limits,
          [=](const Kernels& kernels, const Row&, int i, float*) { run(kernels, i, 0, width); },
          width, run};
}

RowOp quantize_slots(Input x, Quantizer quantizer, Input route, View<uint8_t> y) {
  const int slots = std::max(1, route.width / 2), apart = x.width == quantizer.n ? 0 : quantizer.n;
  Limits limits = rows_of(x, route, y);
  limits.need_scratch(quantizer.scratch_floats());
  return {limits, [=](const Kernels& kernels, const Row&, int i, float* scratch) {
            for (int slot = 0; slot < slots; slot++) {
              const int expert = route.data ? chosen_expert(route[i], slot, kMaxExperts) : 0;
              uint8_t* row = y[i] + slot * (y.width / slots);
              quantizer.apply(kernels, x[i] + slot * apart, expert, row, scratch);
            }
          }};
}

}  // namespace

RowOp embed(int module, Weights table, Input smoothing, EmbedBy by, Output y) {
  require_width(table.matrix.inputs, y);
  require(table.matrix.format != Format::int4 &&
              smoothing.width == table.matrix.is_quantized() * y.width,
          "an embedding is stored as floats, or as int8 with its smoothing");
  Limits limits = rows_of(y);
  const int entries = table.matrix.outputs;
  if (by != EmbedBy::token_type)
    (by == EmbedBy::position ? limits.positions : limits.tokens) = entries;
  limits.need_scratch(std::max(kMaxRank, padded_width(y.width)));
  const ModuleId target{module, ModuleId::Kind::embed, table.matrix.outputs, y.width};
  return {limits, [=](const Kernels& kernels, const Row& row, int i, float* low) {
            const int id = by == EmbedBy::token      ? row.token
                           : by == EmbedBy::position ? row.position
                                                     : std::min(row.token_type, entries - 1);
            const Patch* patch = patch_of(row, target);
            const Matrix& matrix = (patch && patch->replaced ? *patch->replaced : table).matrix;
            if (matrix.blocks)
              decode_row(kernels, matrix, id, y[i]);
            else
              kernels.lookup(matrix, id, matrix.is_quantized() ? low : y[i]);
            if (matrix.is_quantized())
              std::transform(low, low + y.width, smoothing.data, y[i], std::multiplies());
            if (patch && patch->lora_a) kernels.lookup(patch->lora_a->matrix, id, low);
            if (patch) patch->expand(kernels, low, 1, y[i], y.stride);
          }};
}

RowOp angles(Input frequencies, float factor, Output y, std::vector<int> axes) {
  const int half = frequencies.width;
  require(axes.empty() || (int(axes.size()) == half &&
                           std::ranges::all_of(axes, [](int a) { return 0 <= a && a < 3; })),
          "each frequency needs one of three axes");
  require_width(int64_t(2) * half, y);
  return {rows_of(y), [=](const Kernels&, const Row& row, int i, float*) {
            for (int j = 0; j < half; j++) {
              const int position = axes.empty() ? row.position : row.axes[axes[j]];
              // Rounded to a float, as it was in training.
              const double angle = float(position) * frequencies.data[j];
              y[i][j] = float(std::cos(angle)) * factor;
              y[i][half + j] = float(std::sin(angle)) * factor;
            }
          }};
}

RowOp image_embedding(Input x, int column, bool is_added, Output y) {
  require_width(x.width, y);
  require(column >= 0, "an embedding's column can't be negative");
  return {rows_of(x, y), [=](const Kernels& kernels, const Row& row, int i, float*) {
            const bool is_image = row.embedding.size() >= size_t(column) + y.width;
            if (is_image && is_added)
              return kernels.add(x[i], &row.embedding[column], y.width, y[i]);
            std::copy_n(is_image ? &row.embedding[column] : x[i], y.width, y[i]);
          }};
}

RowOp clamp(Input x, Input low, Input high, Output y) {
  require_width(x.width, y);
  require_width(1, low, high);
  return {rows_of(x, y), [=](const Kernels&, const Row&, int i, float*) {
            std::transform(x[i], x[i] + y.width, y[i],
                           [least = *low.data, most = *high.data](float v) {
                             return std::min(std::max(v, least), most);
                           });
          }};
}

RowOp attention_temperature(float beta, int period, Output y) {
  require_width(1, y);
  require(period > 0, "a period must be positive");
  return {rows_of(y), [=](const Kernels&, const Row& row, int i, float*) {
            *y[i] = 1 + beta * float(std::log1p(double(row.position / period)));
          }};
}

RowOp rope(Input x, Input angles, int head_size, bool interleaved, Output y) {
  const int rotary_size = angles.width;
  require_width(x.width, y);
  require(rotary_size > 0 && rotary_size % 2 == 0 && rotary_size <= head_size &&
              x.width % head_size == 0,
          "angles don't fit heads");
  const int half = rotary_size / 2;
  Limits limits = rows_of(x, angles, y);
  limits.need_scratch(rotary_size);
  return {limits, [=](const Kernels& kernels, const Row&, int i, float* halves) {
            for (int head = 0; head < x.width; head += head_size) {
              for (int j = 0; interleaved && j < half; j++)
                halves[j] = x[i][head + 2 * j], halves[half + j] = x[i][head + 2 * j + 1];
              kernels.rope(interleaved ? halves : x[i] + head, angles[i], half, y[i] + head);
              if (y.data != x.data)
                std::copy_n(x[i] + head + rotary_size, head_size - rotary_size,
                            y[i] + head + rotary_size);
            }
          }};
}

RowOp add(Input a, Input b, Output y) {
  require_width(a.width, b, y);
  return {rows_of(a, b, y), [=](const Kernels& kernels, const Row&, int i, float*) {
            kernels.add(a[i], b[i], y.width, y[i]);
          }};
}

RowOp norm(int module, Input x, Input weight, Input bias, bool centre, float epsilon, Output y) {
  const int size = weight.width;
  require_width(x.width, y);
  require_width(size, bias.data ? bias : weight);
  require(x.width % size == 0, "a norm's weight doesn't fit its input");
  const ModuleId target{module, ModuleId::Kind::norm, size, size};
  return {rows_of(x, y), [=](const Kernels& kernels, const Row& row, int i, float*) {
            const Patch* patch = patch_of(row, target);
            const float* scale = patch && patch->scale.data ? patch->scale.data : weight.data;
            const float* shift = patch && patch->shift.data ? patch->shift.data : bias.data;
            for (int at = 0; at < x.width; at += size)
              kernels.norm(x[i] + at, scale, shift, centre, epsilon, size, y[i] + at);
          }};
}

RowOp activate(Activation kind, Input x, Input times, float limit, Output y) {
  const bool is_scalar = times.width == 1;
  require_width(x.width, times.data && !is_scalar ? times : x, y);
  const auto run = [=](const Kernels& kernels, int i, int first, int count) {
    kernels.activate(kind, x[i] + first, 1 / limit, is_scalar ? limit * *times[i] : limit,
                     is_scalar || !times.data ? nullptr : times[i] + first, count, y[i] + first);
  };
  return by_columns(rows_of(x, times, y), y.width, run);
}

RowOp clamped_swiglu(Input gate, Input up, float limit, float bound, Output y) {
  const int n = y.width;
  require_width(n, gate, up);
  require(bound > 0, "a clamp's bound must be positive");
  Limits limits = rows_of(gate, up, y);
  limits.need_scratch(n);
  return {limits, [=](const Kernels& kernels, const Row&, int i, float* scratch) {
            Glu{Activation::silu, limit, bound}.apply(kernels, gate[i], up[i], n, y[i], scratch);
          }};
}

RowOp quantize(Input x, Input factors, Input route, View<uint8_t> y) {
  const int n = factors.width, slots = std::max(1, route.width / 2);
  require(n <= kMaxQuantizedWidth, "a row is too wide to quantise");
  require_width(int64_t(n) * slots, x);
  require_width(int64_t(quantized_row_bytes(n)) * slots, y);
  return quantize_slots(x, {n, 0, factors, {}}, route, y);
}

RowOp quantize_blocks(Input x, int n, int group, View<const int32_t> orders, Input route,
                      View<uint8_t> y) {
  require(
      n > 0 && n <= kMaxQuantizedWidth && (group == 32 || group == kSuperblock) && n % group == 0,
      "a row is not whole blocks");
  const int slots = std::max(1, route.width / 2);
  if (x.width != n) require_width(int64_t(n) * slots, x);
  if (orders.data) require_width(n, orders);
  require_width(int64_t(activation_blocks_bytes(n)) * slots, y);
  if (route.data || orders.data) return quantize_slots(x, {n, group, {}, orders}, route, y);
  return by_columns(rows_of(x, y), n, [=](const Kernels& kernels, int i, int first, int count) {
    auto* blocks = reinterpret_cast<ActivationBlock*>(y[i]);
    kernels.quantize_blocks(x[i] + first, count, group, blocks + first / kSuperblock);
  });
}

RowOp pick(Input x, int period, int offset, Output y) {
  const int parts = period > 0 ? x.width / period : 0, size = parts ? y.width / parts : 0;
  require(size > 0 && offset >= 0 && offset <= period - size, "the columns to pick are not there");
  return {rows_of(x, y), [=](const Kernels&, const Row&, int i, float*) {
            for (int part = 0; part < parts; part++)
              std::copy_n(x[i] + part * period + offset, size, y[i] + part * size);
          }};
}

RowOp mix(Input x, Input route, Output y) {
  const int slots = route.width / 2;
  require_width(int64_t(y.width) * slots, x);
  return {rows_of(x, route, y), [=](const Kernels& kernels, const Row&, int i, float*) {
            std::fill_n(y[i], y.width, 0.f);
            for (int slot = 0; slot < slots; slot++)
              kernels.add_scaled(x[i] + slot * y.width, route[i][slots + slot], y.width, y[i]);
          }};
}

RowOp select(Input x, Output y) {
  require_width(x.width, y);
  Limits limits = rows_of(y);
  limits.sources = x.rows;
  return {limits, [=](const Kernels&, const Row& row, int i, float*) {
            std::copy_n(x[row.source], y.width, y[i]);
          }};
}

RowOp join(std::vector<Input> parts, float factor, Output y) {
  Limits limits = rows_of(y);
  int64_t width = 0;
  for (const Input& part : parts) limits.fit_rows(part), width += part.width;
  require_width(width, y);
  return {limits, [=](const Kernels&, const Row&, int i, float*) {
            float* to = y[i];
            for (const Input& x : parts)
              to = std::transform(x[i], x[i] + x.width, to, [=](float v) { return v * factor; });
          }};
}

RowOp spread(Input x, std::vector<int32_t> ids, Output y) {
  require_width(ids.size(), x);
  for (const int32_t id : ids) require(id >= 0 && id < y.width, "an id is outside the vocabulary");
  return {rows_of(x, y), [=](const Kernels&, const Row&, int i, float*) {
            std::fill_n(y[i], y.width, -1e30f);
            for (int j = 0; j < x.width; j++) y[i][ids[j]] = x[i][j];
          }};
}

RowOp keep(Input x, View<uint8_t> store) {
  const bool float32 = holds_float32(store.width, x.width);
  Limits limits = rows_of(x);
  limits.blocks[kFullAttention] = store.rows;
  return {limits, [=](const Kernels&, const Row& row, int i, float*) {
            uint8_t* to = kept_at(store, row, 0);
            if (float32) return void(std::copy_n(x[i], x.width, reinterpret_cast<float*>(to)));
            std::transform(x[i], x[i] + x.width, reinterpret_cast<uint16_t*>(to),
                           [](float v) { return (std::bit_cast<uint32_t>(v) + 0x8000) >> 16; });
          }};
}

RowOp recall(View<const uint8_t> store, int lag, Output y) {
  const bool float32 = holds_float32(store.width, y.width);
  require(lag >= 0, "only the past can be recalled");
  Limits limits = rows_of(y);
  limits.blocks[kFullAttention] = store.rows;
  limits.first_position = lag;
  return {limits, [=](const Kernels&, const Row& row, int i, float*) {
            const uint8_t* from = kept_at(store, row, lag);
            if (float32)
              return void(std::copy_n(reinterpret_cast<const float*>(from), y.width, y[i]));
            const auto* halves = reinterpret_cast<const uint16_t*>(from);
            std::transform(halves, halves + y.width, y[i],
                           [](uint32_t half) { return std::bit_cast<float>(half << 16); });
          }};
}

}  // namespace warmline::row_ops
