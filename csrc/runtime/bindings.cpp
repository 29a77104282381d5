// The Python module. Its types are declared in _native.pyi.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "formats/float_rows.h"
#include "runtime/communicator.h"
#include "runtime/numa.h"
#include "runtime/replay.h"
#include "runtime/view_caster.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace warmline;

namespace {

// Copies a field of an engine.step.Step into the sequences, which it must match in number.
template <class T, class Owner>
void read_column(nb::handle column, std::vector<Sequence>& sequences, T Owner::*field) {
  const auto values = nb::cast<std::vector<T>>(column.attr("tolist")());
  require(values.size() == sequences.size(), "a step's arrays differ in length");
  for (size_t i = 0; i < values.size(); i++) {
    if constexpr (std::is_same_v<Owner, Sampling>)
      sequences[i].sampling.*field = values[i];
    else
      sequences[i].*field = values[i];
  }
}

template <class T>
std::vector<std::vector<T>> read_ragged(nb::handle ragged, size_t count) {
  const auto values =
      nb::cast<nb::ndarray<const T, nb::ndim<1>, nb::c_contig>>(ragged.attr("values"));
  const auto lengths = nb::cast<std::vector<size_t>>(ragged.attr("lengths").attr("tolist")());
  require(lengths.size() == count, "a step's arrays differ in length");
  std::vector<std::vector<T>> lists;
  size_t at = 0;
  for (const size_t length : lengths) {
    require(length <= values.size() - at, "a step's lists overrun their values");
    lists.emplace_back(values.data() + at, values.data() + at + length);
    at += length;
  }
  return lists;
}

void read_images(nb::handle images, Sequence& s) {
  if (images.is_none()) return;
  s.placed_from = s.start;
  s.position_offset = nb::cast<int>(images.attr("position_offset"));
  if (const nb::object rows = images.attr("placements"); nb::len(rows))
    s.placements = nb::cast<View<const int32_t>>(rows);
  if (const nb::object rows = images.attr("embeddings"); nb::len(rows))
    s.embeddings = nb::cast<Input>(rows);
}

std::vector<Sequence> read_step(nb::handle step) {
  const size_t count = nb::len(nb::object(step.attr("starts")));
  std::vector<Sequence> sequences(count);
  read_column(step.attr("first_positions"), sequences, &Sequence::first_position);
  read_column(step.attr("starts"), sequences, &Sequence::start);
  read_column(step.attr("ends"), sequences, &Sequence::end);
  read_column(step.attr("drafts"), sequences, &Sequence::drafts);
  read_column(step.attr("limits"), sequences, &Sequence::limit);
  read_column(step.attr("scored_from"), sequences, &Sequence::scored_from);

  const nb::object settings = step.attr("settings");
  read_column(settings["logprobs"], sequences, &Sequence::logprobs);
  read_column(settings["prompt_logprobs"], sequences, &Sequence::prompt_logprobs);
  read_column(settings["pooled_from"], sequences, &Sequence::pooled_from);
  read_column(settings["second_segment"], sequences, &Sequence::second_segment);
  read_column(settings["temperature"], sequences, &Sampling::temperature);
  read_column(settings["top_p"], sequences, &Sampling::top_p);
  read_column(settings["min_p"], sequences, &Sampling::min_p);
  read_column(settings["top_k"], sequences, &Sampling::top_k);
  read_column(settings["seed"], sequences, &Sampling::seed);
  read_column(settings["repetition_penalty"], sequences, &Sampling::repetition_penalty);
  read_column(settings["presence_penalty"], sequences, &Sampling::presence_penalty);
  read_column(settings["frequency_penalty"], sequences, &Sampling::frequency_penalty);
  read_column(settings["prompt_length"], sequences, &Sampling::prompt_length);
  read_column(settings["min_length"], sequences, &Sampling::min_length);

  auto tokens = read_ragged<int32_t>(step.attr("tokens"), count);
  for (int group = 0; group < kCacheGroups; group++) {
    auto tables = read_ragged<int32_t>(step.attr("block_tables")[group], count);
    for (size_t i = 0; i < count; i++) sequences[i].block_tables[group] = std::move(tables[i]);
  }
  auto stop_tokens = read_ragged<int32_t>(step.attr("stop_tokens"), count);
  auto bias_tokens = read_ragged<int32_t>(step.attr("bias_tokens"), count);
  auto biases = read_ragged<float>(step.attr("biases"), count);
  auto masks = read_ragged<uint8_t>(step.attr("masks"), count);
  const nb::object images = step.attr("images");
  for (size_t i = 0; i < count; i++) {
    read_images(images[i], sequences[i]);
    sequences[i].masks = std::move(masks[i]);
    sequences[i].tokens = std::move(tokens[i]);
    sequences[i].sampling.stop_tokens = std::move(stop_tokens[i]);
    sequences[i].sampling.bias_tokens = std::move(bias_tokens[i]);
    sequences[i].sampling.biases = std::move(biases[i]);
  }
  return sequences;
}

template <class T>
nb::object to_numpy(std::vector<T>& values) {
  return nb::ndarray<nb::numpy, T, nb::ndim<1>>(values.data(), {values.size()})
      .cast(nb::rv_policy::copy);
}

nb::object rows_to_numpy(std::vector<float>& values, size_t width) {
  if (values.empty()) return nb::none();
  return nb::ndarray<nb::numpy, float, nb::ndim<2>>(values.data(), {values.size() / width, width})
      .cast(nb::rv_policy::copy);
}

nb::list to_python(std::vector<Score>& scores) {
  nb::list list;
  for (Score& score : scores)
    list.append(nb::make_tuple(score.rank, to_numpy(score.tokens), to_numpy(score.logprobs)));
  return list;
}

// Python's other threads go on meanwhile, but wait their turn to use this replay.
template <class Work>
void alone_in(Replay& replay, const Work& work) {
  nb::gil_scoped_release unlocked;
  std::lock_guard lock(replay.in_use);
  work();
}

nb::list run(Replay& replay, const Graph& graph, nb::handle step, nb::tuple adapters) {
  std::vector<Sequence> sequences = read_step(step);
  require(adapters.size() == sequences.size(), "a step's arrays differ in length");
  for (size_t i = 0; i < sequences.size(); i++)
    if (!adapters[i].is_none()) sequences[i].adapter = nb::cast<const Adapter*>(adapters[i]);
  const int rounds = nb::cast<int>(step.attr("rounds"));
  const double seconds = nb::cast<double>(step.attr("seconds"));
  alone_in(replay, [&] {
    std::lock_guard lock(graph.in_use);
    replay.run(graph, sequences, rounds, seconds);
  });
  nb::list outcomes;
  for (Sequence& s : sequences) {
    const std::vector<int32_t> sampled(s.tokens.end() - s.sampled, s.tokens.end());
    outcomes.append(nb::make_tuple(sampled, to_python(s.prompt_scores), to_python(s.scores),
                                   s.failed, rows_to_numpy(s.vectors, graph.result.width)));
  }
  return outcomes;
}

using AnyMatrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

// NumPy can't export bfloat16, so that comes as uint16.
FloatRows float_rows(const AnyMatrix& rows) {
  const auto type = rows.dtype();
  const bool is_bfloat16 = type == nb::dtype<uint16_t>();
  const bool is_float = type.code == nb::dtype<float>().code && type.bits <= 32;
  require((is_bfloat16 || is_float) && rows.size() &&
              std::max(rows.shape(0), rows.shape(1)) < kMaxOutputs &&
              (rows.stride(1) == 1 || rows.shape(1) == 1),
          "these are not rows of floats");
  const Format half = is_bfloat16 ? Format::bfloat16 : Format::float16;
  return {type.bits == 32 ? Format::float32 : half, static_cast<const uint8_t*>(rows.data()),
          int(rows.shape(0)), int(rows.shape(1)), rows.stride(0) * type.bits / 8};
}

Kernels kernels_named(const std::string& name) {
  for (const Kernels& kernels : usable_kernels())
    if (name == kernels.name) return kernels;
  throw std::invalid_argument("this processor can't run " + name);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine may well be alive when the interpreter exits
  m.attr("PANEL") = kPanel;
  m.attr("BLOCK_TOKENS") = kBlockTokens;
  m.attr("EXCHANGE_COUNT_BYTES") = Communicator::kCountBytes;
  m.def("padded_width", padded_width);
  m.def("quantized_row_bytes", quantized_row_bytes);
  m.def("activation_blocks_bytes", activation_blocks_bytes);
  m.def("head_cache_bytes", head_cache_bytes);
  m.def("latent_cache_bytes", latent_cache_bytes);
  m.def("delta_block_floats", delta_block_floats);
  m.def("move_to_nodes", [](View<const uint8_t> rows, const std::vector<int>& nodes) {
    nb::gil_scoped_release unlocked;
    return move_to_nodes(rows.data, (rows.rows - 1) * rows.stride + rows.width, nodes);
  });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels& kernels : usable_kernels()) names.push_back(kernels.name);
    return names;
  });

  nb::enum_<Format>(m, "Format")
      .value("int4", Format::int4)
      .value("int8", Format::int8)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("float32", Format::float32);
  nb::enum_<CacheFormat>(m, "CacheFormat")
      .value("int8", CacheFormat::int8)
      .value("int16", CacheFormat::int16)
      .value("float32", CacheFormat::float32);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("relu", Activation::relu);
  nb::enum_<EmbedBy>(m, "EmbedBy")
      .value("token", EmbedBy::token)
      .value("position", EmbedBy::position)
      .value("token_type", EmbedBy::token_type);
  nb::enum_<PoolingMode>(m, "PoolingMode")
      .value("mean", PoolingMode::mean)
      .value("mean_sqrt_len_tokens", PoolingMode::mean_sqrt_len_tokens)
      .value("weightedmean", PoolingMode::weightedmean)
      .value("max", PoolingMode::max)
      .value("lasttoken", PoolingMode::lasttoken);
  nb::enum_<GraphOutput>(m, "GraphOutput")
      .value("logits", GraphOutput::logits)
      .value("first_row", GraphOutput::first_row)
      .value("last_row", GraphOutput::last_row)
      .value("every_row", GraphOutput::every_row);

  nb::class_<StoredFormat>(m, "StoredFormat")
      .def(nb::init<const std::string&, const std::vector<int8_t>&>())
      .def(nb::init<int, int, bool, Format, bool>())
      .def("panel_bytes", [](const StoredFormat& f, int inputs) { return f.panel_bytes(inputs); })
      .def_prop_ro("activation_group",
                   [](const StoredFormat& f) { return f.is_fp8 ? 0 : f.activation_group(); });
  nb::class_<Weights>(m, "Weights")
      .def(nb::init<std::shared_ptr<StoredFormat>, int, int, View<const uint8_t>, Input>(),
           "format"_a, "inputs"_a, "outputs"_a, "panels"_a, "bias"_a.none())
      .def(nb::init<Format, int, int, View<const uint8_t>, Input, Input>(), "format"_a, "inputs"_a,
           "outputs"_a, "panels"_a, "scales"_a.none(), "bias"_a.none());
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<int, Weights, Input, View<const uint8_t>, Output>(), "module"_a, "weights"_a,
           "x"_a, "quantized"_a.none(), "y"_a);
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<int, std::vector<Weights>, Input, View<const uint8_t>, Output>(), "module"_a,
           "weights"_a, "x"_a.none(), "quantized"_a.none(), "y"_a.none());
  nb::class_<Glu>(m, "Glu").def(nb::init<Activation, float, float>());
  nb::class_<State>(m, "State").def(nb::init<View<uint8_t>, int>());

  nb::enum_<ModuleId::Kind>(m, "Kind")
      .value("linear", ModuleId::Kind::linear)
      .value("embed", ModuleId::Kind::embed)
      .value("norm", ModuleId::Kind::norm);
  using Part = std::optional<Weights>;
  nb::class_<ModuleId>(m, "ModuleId").def(nb::init<int, ModuleId::Kind, int, int, int>());
  nb::class_<Patch>(m, "Patch")
      .def(nb::init<ModuleId, Part, Part, Part, Input, Input>(), "target"_a, "replaced"_a.none(),
           "down"_a.none(), "up"_a.none(), "scale"_a.none(), "shift"_a.none());
  nb::class_<Adapter>(m, "Adapter").def(nb::init<std::vector<Patch>>());

  nb::class_<Routing>(m, "Routing").def(nb::init<bool, bool, float, float, int, int, int>());
  nb::class_<RowOp>(m, "RowOp")
      .def_static("embed", row_ops::embed, "module"_a, "table"_a, "smoothing"_a.none(), "by"_a,
                  "y"_a)
      .def_static("angles", row_ops::angles, "frequencies"_a, "factor"_a, "y"_a,
                  "axes"_a = std::vector<int>())
      .def_static("image_embedding", row_ops::image_embedding)
      .def_static("clamp", row_ops::clamp)
      .def_static("attention_temperature", row_ops::attention_temperature)
      .def_static("rope", row_ops::rope)
      .def_static("add", row_ops::add)
      .def_static("norm", row_ops::norm, "module"_a, "x"_a, "weight"_a, "bias"_a.none(), "centre"_a,
                  "epsilon"_a, "y"_a)
      .def_static("activate", row_ops::activate, "kind"_a, "x"_a, "times"_a.none(), "limit"_a,
                  "y"_a)
      .def_static("clamped_swiglu", row_ops::clamped_swiglu)
      .def_static("quantize", row_ops::quantize, "x"_a, "factors"_a, "route"_a.none(), "y"_a)
      .def_static("quantize_blocks", row_ops::quantize_blocks, "x"_a, "inputs"_a, "group"_a,
                  "orders"_a.none(), "route"_a.none(), "y"_a)
      .def_static("pick", row_ops::pick)
      .def_static("route", row_ops::route, "logits"_a, "routing"_a, "correction_bias"_a.none(),
                  "expert_scales"_a.none(), "y"_a)
      .def_static("mix", row_ops::mix)
      .def_static("select", row_ops::select)
      .def_static("join", row_ops::join)
      .def_static("spread", row_ops::spread)
      .def_static("keep", row_ops::keep)
      .def_static("recall", row_ops::recall);
  nb::class_<Stage>(m, "Stage")
      .def_static("rows", stages::rows)
      .def_static("linears", stages::linears)
      .def_static("experts", stages::experts)
      .def_static("expert_mlps", stages::expert_mlps, "route"_a, "projections"_a, "glu"_a, "down"_a,
                  "factors"_a.none(), "orders"_a.none())
      .def_static("attention", stages::attention, "queries"_a, "keys"_a.none(), "values"_a.none(),
                  "head_size"_a, "scale"_a, "window"_a, "lag"_a, "cache"_a, "format"_a, "y"_a,
                  "soft_cap"_a = 0.f, "sinks"_a.none() = nb::none(), "sees_images"_a = false)
      .def_static("latent_attention", stages::latent_attention)
      .def_static("encoder_attention", stages::encoder_attention, "queries"_a, "keys"_a, "values"_a,
                  "head_size"_a, "scale"_a, "before"_a, "after"_a, "bias"_a.none(), "buckets"_a,
                  "format"_a, "y"_a)
      .def_static("pool", stages::pool)
      .def_static("convolve", stages::convolve, "x"_a, "weights"_a, "bias"_a.none(), "head_size"_a,
                  "recent"_a, "y"_a)
      .def_static("mamba2", stages::mamba2)
      .def_static("delta_rule", stages::delta_rule)
      .def_static("gather", stages::gather);
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<std::vector<Stage>, std::vector<Stage>, Input, GraphOutput>(), "body"_a,
           "tail"_a, "result"_a, "output"_a = GraphOutput::logits)
      .def_ro("seconds", &Graph::seconds);

  nb::class_<Replay>(m, "Replay")
      .def("__init__",
           [](Replay* self, const std::string& instruction_set, int threads) {
             new (self) Replay(kernels_named(instruction_set), threads);
           })
      .def_prop_ro("threads", [](const Replay& replay) { return replay.context.pool.size(); })
      .def("run", run)
      .def("apply",
           [](Replay& replay, Stage stage, nb::handle step) {  // a copy, for its working lists
             std::vector<Sequence> sequences = read_step(step);
             alone_in(replay, [&] { replay.apply(stage, sequences); });
           })
      .def("pack",
           [](Replay& replay, Format format, AnyMatrix rows, Input factors, View<uint8_t> panels,
              Output scales) {
             bool is_finite;
             alone_in(replay, [&] {
               is_finite = pack(replay.context, format, float_rows(rows), factors, panels, scales);
             });
             return is_finite;
           })
      .def("column_squares",
           [](Replay& replay, AnyMatrix rows, Output sums) {
             bool is_finite;
             alone_in(replay,
                      [&] { is_finite = column_squares(replay.context, float_rows(rows), sums); });
             return is_finite;
           })
      .def("pin",
           [](Replay& replay, int thread, const std::vector<int>& processors) {
             return replay.context.pool.pin(thread, processors);
           })
      .def(
          "observe",
          [](Replay& replay, std::optional<decltype(Pool::observer)> observer) {
            alone_in(replay, [&] { replay.context.pool.observer = observer.value_or(nullptr); });
          },
          "observer"_a.none())
      .def("repack",
           [](Replay& replay, const StoredFormat& format, int inputs,
              nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig> blocks, View<uint8_t> panels) {
             // Unlike other views, these rows may lie at any address.
             const View<const uint8_t> rows{blocks.data(), int(blocks.shape(0)),
                                            int(blocks.shape(1)), blocks.shape(1)};
             bool is_finite;
             alone_in(replay,
                      [&] { is_finite = repack(replay.context, format, inputs, rows, panels); });
             return is_finite;
           })
      .def(
          "join",
          [](Replay& replay, int rank, View<uint8_t> memory,
             std::optional<Communicator::Transport> transport) {
            auto communicator =
                std::make_shared<Communicator>(rank, memory, transport.value_or(nullptr));
            alone_in(replay, [&] { replay.context.communicator.swap(communicator); });
          },
          "rank"_a, "memory"_a, "transport"_a.none())
      .def("interrupt", &Replay::interrupt);
}
