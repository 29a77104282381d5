// A mixture's experts, as a grouped GEMM (as in MegaBlocks, and vLLM's fused MoE).
//
// Layout: rows are sorted into groups by expert; see expert_groups.h.
// Tasks: with many groups, as in prefill, a task takes one group through the whole MLP, while its
// records stay in the core's cache. With few, as in decoding, threads share each group's GEMMs.
#include <cstring>
#include <utility>

#include "stages/expert_groups.h"
#include "stages/stages.h"

namespace warmline::stages {
namespace {

constexpr int kSegmentRows = 12;  // per LoRA GEMM, and per task of row-wise work
constexpr int kTasksPerThread = 8;
constexpr size_t kWorkspaceBytes = 64 << 20;  // unless a single group needs more

struct Projection {
  int module;
  std::vector<Weights> weights;
  Field x, input, y;  // `input` is what the GEMM reads: x, or x quantised

  const Matrix& matrix(const Group& group) const { return weights[group.expert].matrix; }

  void gather(const Group& group, const Field& field) const {
    if (!field.is_copied(group)) return;
    // The second half of an int8 row is its remainder, which few have.
    const bool may_be_short = &field == &input && matrix(group).is_quantized();
    for (int r = 0; r < group.rows(); r++) {
      const uint8_t* from = field.in_array(group.choices[r]);
      const bool is_short =
          may_be_short && !reinterpret_cast<const QuantizedHeader*>(from)->has_remainder;
      std::memcpy(field.at(group, r), from, field.bytes >> is_short);
    }
  }

  // One of `pieces` equal shares of the outputs.
  void multiply(const Kernels& kernels, const Group& group, int piece, int pieces,
                float* scratch) const {
    const int panels = kernels.task_panels;
    const int tasks = ceil_div(matrix(group).outputs, panels * kPanel);
    for (int task = tasks * piece / pieces; task < tasks * (piece + 1) / pieces; task++) {
      const Gemm part{
          .matrix = matrix(group).part(task * panels, panels),
          .rows = group.rows(),
          .x = input.at(group),
          .x_stride = input.stride(group),
          .y = y.floats(group) + task * panels * kPanel,
          .y_stride = y.stride(group) / sizeof(float),
      };
      gemm(kernels, part, scratch);
    }
  }

  void add_lora(const Kernels& kernels, const Batch& batch, const Group& group, float* low) const {
    const ModuleId target{module, ModuleId::Kind::linear, matrix(group).inputs,
                          matrix(group).outputs, group.expert};
    const auto row = [&](int r) -> const Batch::Row& { return batch.rows[group.choices[r].row]; };
    for (int first = 0, end = 0; first < group.rows(); first = end) {
      while (end < group.rows() && row(end).adapter == row(first).adapter) end++;
      const Patch* patch = patch_of(row(first), target);
      if (!patch) continue;
      const Group own = group.part(first, end - first);
      if (x.offset != input.offset) gather(own, x);
      if (patch->lora_a)
        kernels.float_gemm(float_gemm_of(patch->lora_a->matrix, own.rows(), x.floats(own),
                                         x.stride(own) / sizeof(float), low, patch->rank()));
      patch->expand(kernels, low, own.rows(), y.floats(own), y.stride(own) / sizeof(float));
    }
  }

  // After `multiply`, for at most kSegmentRows rows.
  void finish(const Kernels& kernels, const Batch& batch, const Group& group, float* low) const {
    add_lora(kernels, batch, group, low);
    for (int r = 0; y.is_copied(group) && r < group.rows(); r++)
      std::memcpy(y.in_array(group.choices[r]), y.at(group, r), y.bytes);
  }
};

class Mixture {
 public:
  Mixture(Input route, const std::vector<Experts>& projections) : route_(route) {
    require(slots() > 0 && !projections.empty(), "there are no experts");
    limits.fit_rows(route);
    limits.need_scratch(kSegmentRows * kMaxRank);
    for (const Experts& experts : projections) {
      const Matrix& matrix = checked(experts, projections[0].weights.size());
      require(experts.x.data, "an expert has no input");
      const Field x = field(experts.x, matrix.inputs);
      const int quantized = quantized_input_bytes(matrix);
      require(!quantized || experts.quantized.data, "an expert needs its input quantised");
      first_.push_back({experts.module, experts.weights, x,
                        quantized ? field(experts.quantized, quantized) : x,
                        output(experts.y, matrix.outputs)});
    }
  }

  void add_down(Glu glu, const Experts& down, Input factors, View<const int32_t> orders) {
    const Matrix& matrix = checked(down, first_[0].weights.size());
    for (const Projection& each : first_)
      require(first_.size() <= 2 && !each.y.array && each.y.bytes == matrix.inputs * sizeof(float),
              "an expert's projections don't match");
    require(!glu.bound || first_.size() == 2, "a clamped SwiGLU needs a gate");
    const int n = matrix.inputs, quantized = quantized_input_bytes(matrix);
    require(factors.width == (matrix.is_quantized() ? n : 0) && (!orders.data || orders.width == n),
            "an expert's smoothing or order doesn't match its inputs");
    const int group = matrix.blocks ? matrix.blocks->activation_group() : 0;
    if (quantized) quantizer_ = {n, group, factors, orders};
    limits.need_scratch(quantized ? quantizer_->scratch_floats() : n);
    const Field x = first_[0].y, input = quantized ? field(quantized) : x;
    down_ = {down.module, down.weights, x, input, output(down.y, matrix.outputs)};
    glu_ = glu;
  }

  void operator()(Context& context, const Batch& batch) {
    const std::span<Group> groups =
        sorter_.sort(route_, batch.rows.size(), first_[0].weights.size(), record_bytes());
    size_t largest = 0;  // in bytes of records
    for (const Group& group : groups) largest = std::max(largest, group.rows() * record_bytes());
    const size_t threads = context.pool.size();
    if (groups.size() >= kTasksPerThread * threads && threads * largest <= kWorkspaceBytes)
      return run_whole(context, batch, groups, largest);
    for (size_t first = 0, end = 0; first < groups.size(); first = end) {
      size_t bytes = 0;
      do bytes += groups[end++].rows() * record_bytes();
      while (end < groups.size() && bytes + largest <= kWorkspaceBytes);
      run_shared(context, batch, groups.subspan(first, end - first), workspace(context, bytes));
    }
  }

  Limits limits;

 private:
  int slots() const { return route_.width / 2; }
  // An odd number of cache lines, so that records don't share cache sets.
  size_t record_bytes() const { return fields_end_ | 64; }

  const Matrix& checked(const Experts& experts, size_t count) {
    require(count > 0 && experts.weights.size() == count, "projections differ in their experts");
    const Matrix& first = experts.weights[0].matrix;
    for (const Weights& each : experts.weights)
      require(each.matrix.format == first.format && each.matrix.blocks == first.blocks &&
                  each.matrix.inputs == first.inputs && each.matrix.outputs == first.outputs,
              "experts differ in shape or format");
    require(first.inputs <= kMaxQuantizedWidth, "an expert is too wide");
    limits.need_scratch(gemm_scratch_floats(first));
    return first;
  }

  Field field(size_t bytes) {
    return {std::exchange(fields_end_, fields_end_ + (bytes + 63) / 64 * 64), bytes};
  }

  // The array has `width` values for each slot, or one such vector that the slots share.
  template <class T>
  Field field(const View<T>& view, int64_t width) {
    require(view.width == width || view.width == width * slots(), "an expert's arrays don't match");
    limits.fit_rows(view);
    auto* array = const_cast<uint8_t*>(reinterpret_cast<const uint8_t*>(view.data));
    const size_t bytes = width * sizeof(T);
    for (const Projection& earlier : first_)  // gate and up gather their input once
      for (const Field& known : {earlier.x, earlier.input})
        if (known.array == array && known.bytes == bytes) return known;
    const size_t slot_stride = view.width == width ? 0 : bytes;
    return {field(bytes).offset, bytes, array, view.stride * sizeof(T), slot_stride, view.owner};
  }

  Field output(const Output& y, int64_t width) {
    require(!y.data || y.width == width * slots(), "an expert's arrays don't match");
    return y.data ? field(y, width) : field(width * sizeof(float));
  }

  static uint8_t* workspace(Context& context, size_t bytes) {
    std::vector<float>& floats = context.shared_scratch;
    floats.resize(std::max(floats.size(), bytes / sizeof(float) + kLanes));
    auto* start = reinterpret_cast<uint8_t*>(floats.data());
    return start + -reinterpret_cast<uintptr_t>(start) % 64;
  }

  void gather(const Group& group) const {
    for (const Projection& each : first_)
      if (&each == &first_[0] || each.input.offset != first_[0].input.offset)
        each.gather(group, each.input);
  }

  // From the first projections' GEMMs to the down projection's input, for one segment.
  void activate(const Kernels& kernels, const Batch& batch, const Group& segment,
                float* scratch) const {
    for (const Projection& each : first_) each.finish(kernels, batch, segment, scratch);
    for (int r = 0; down_ && r < segment.rows(); r++) {
      float* x = down_->x.floats(segment, r);
      const float* up = first_.size() > 1 ? first_[1].y.floats(segment, r) : nullptr;
      glu_.apply(kernels, x, up, down_->matrix(segment).inputs, x, scratch);
      if (quantizer_)
        quantizer_->apply(kernels, x, segment.expert, down_->input.at(segment, r), scratch);
    }
  }

  void run_whole(Context& context, const Batch& batch, std::span<Group> groups,
                 size_t thread_bytes) const {
    const Kernels& kernels = context.kernels;
    uint8_t* records = workspace(context, context.pool.size() * thread_bytes);
    context.pool.run(groups.size(), [&](int task, int thread) {
      float* scratch = context.scratch(thread);
      Group group = groups[task];
      group.records = records + thread * thread_bytes;
      gather(group);
      for (const Projection& each : first_) each.multiply(kernels, group, 0, 1, scratch);
      for (int first = 0; first < group.rows(); first += kSegmentRows)
        activate(kernels, batch, group.part(first, kSegmentRows), scratch);
      if (!down_) return;
      down_->multiply(kernels, group, 0, 1, scratch);
      for (int first = 0; first < group.rows(); first += kSegmentRows)
        down_->finish(kernels, batch, group.part(first, kSegmentRows), scratch);
    });
  }

  void run_shared(Context& context, const Batch& batch, std::span<Group> groups, uint8_t* records) {
    const Kernels& kernels = context.kernels;
    segments_.clear();
    for (Group& group : groups) {
      group.records = std::exchange(records, records + group.rows() * record_bytes());
      for (int first = 0; first < group.rows(); first += kSegmentRows)
        segments_.push_back(group.part(first, kSegmentRows));
    }
    const auto for_each_segment = [&](const auto& f) {
      context.pool.run(segments_.size(),
                       [&](int task, int thread) { f(segments_[task], context.scratch(thread)); });
    };
    const auto multiply = [&](std::span<const Projection> projections) {
      const int count = groups.size(), gemms = count * projections.size();
      const int pieces = ceil_div(2 * kTasksPerThread * context.pool.size(), gemms);
      context.pool.run(gemms * pieces, [&](int task, int thread) {
        const int index = task / pieces;
        projections[index / count].multiply(kernels, groups[index % count], task % pieces, pieces,
                                            context.scratch(thread));
      });
    };
    const auto is_copied = [](const Group& group) { return !group.is_in_place; };
    const bool has_copies = std::any_of(groups.begin(), groups.end(), is_copied);
    const auto has_adapter = [](const Batch::Row& row) { return row.adapter; };
    const bool needs_finish =
        has_copies || std::any_of(batch.rows.begin(), batch.rows.end(), has_adapter);

    if (has_copies) for_each_segment([&](const Group& segment, float*) { gather(segment); });
    multiply(first_);
    if (down_ || needs_finish)
      for_each_segment(
          [&](const Group& s, float* scratch) { activate(kernels, batch, s, scratch); });
    if (!down_) return;
    multiply({&*down_, 1});
    if (needs_finish)
      for_each_segment(
          [&](const Group& s, float* scratch) { down_->finish(kernels, batch, s, scratch); });
  }

  Input route_;
  std::vector<Projection> first_;  // those that read the batch's arrays: gate and up, in an MLP
  Glu glu_ = {};
  std::optional<Quantizer> quantizer_;
  std::optional<Projection> down_;
  size_t fields_end_ = 0;
  ExpertGroups sorter_;
  std::vector<Group> segments_;  // kept, so that a round allocates nothing
};

}  // namespace

Stage experts(Input route, std::vector<Experts> projections) {
  for (const Experts& each : projections) require(each.y.data, "an expert has no output");
  const Mixture mixture(route, projections);
  return {mixture.limits, mixture};
}

Stage expert_mlps(Input route, std::vector<Experts> projections, Glu glu, Experts down,
                  Input factors, View<const int32_t> orders) {
  Mixture mixture(route, projections);
  mixture.add_down(glu, down, factors, orders);
  return {mixture.limits, mixture};
}

}  // namespace warmline::stages
