// The only file that includes cuDNN's frontend.

#include "CudnnPlan.h"

// The frontend opens libcuda.so, which only comes with the toolkit, and refuses
// a machine that has two versions of libcudart. This `dlopen` hides the real
// one from it, and hands out the libraries that Headwater has chosen.
namespace cudnn_frontend {
void *cudnn_dlhandle; // NOLINT(readability-identifier-naming)
static void *cudaRuntimeLibrary, *driverLibrary;

static void *dlopen(std::string_view name, int) {
  if (name == "libcuda.so")
    return driverLibrary;
  bool matches =
      name == "libcudart.so." + std::to_string(CUDART_VERSION / 1000);
  return matches ? cudaRuntimeLibrary : nullptr;
}
} // namespace cudnn_frontend

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#include <cudnn_frontend.h>

using namespace headwater::cuda;
namespace fe = cudnn_frontend;

struct CudnnPlan::Graph : fe::graph::Graph {};

namespace {
using TensorRef = std::shared_ptr<fe::graph::Tensor_attributes>;

class GraphBuilder {
public:
  GraphBuilder(fe::graph::Graph &graph, const CudnnAttention &attention)
      : graph(graph), attention(attention) {}

  void build() {
    graph.set_io_data_type(getType(attention.tensors.at(Query)))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (has(ResultGrad))
      addBackward();
    else
      addForward();
  }

private:
  static fe::DataType_t getType(const CudnnTensor &tensor) {
    return fe::detail::convert_from_cudnn_type(tensor.type);
  }

  bool has(CudnnOperand operand) const {
    return attention.tensors.contains(operand);
  }

  TensorRef describe(TensorRef target, int64_t uid, const CudnnTensor &tensor) {
    target->set_uid(uid)
        .set_name("operand" + std::to_string(uid))
        .set_data_type(getType(tensor))
        .set_dim({tensor.sizes.begin(), tensor.sizes.end()})
        .set_stride({tensor.strides.begin(), tensor.strides.end()});
    if (tensor.packed)
      target->set_ragged_offset(describe(
          graph.tensor({}), getStartsOperand(uid),
          {CUDNN_DATA_INT64, {tensor.sizes[0] + 1, 1, 1, 1}, {1, 1, 1, 1}}));
    return target;
  }

  TensorRef input(CudnnOperand operand) {
    return describe(graph.tensor({}), operand, attention.tensors.at(operand));
  }

  void output(const TensorRef &target, CudnnOperand operand) {
    describe(target, operand, attention.tensors.at(operand))->set_output(true);
  }

  template <typename Options>
  Options getOptions() {
    Options options;
    options.set_name("attention").set_attn_scale(attention.scale);
    if (attention.causal)
      options.set_causal_mask(true);
    if (attention.windowBefore != 0)
      options.set_diagonal_band_left_bound(attention.windowBefore);
    if (attention.windowAfter != 0)
      options.set_diagonal_band_right_bound(attention.windowAfter - 1);
    if (attention.alibi)
      options.set_alibi_mask(true);
    if (has(Bias))
      options.set_bias(input(Bias));
    if (has(KeyLengths))
      options.set_padding_mask(true)
          .set_seq_len_q(input(QueryLengths))
          .set_seq_len_kv(input(KeyLengths));
    if (has(Seed))
      options.set_dropout(attention.dropoutRatio, input(Seed),
                          input(SeedOffset));
    return options;
  }

  void addForward() {
    auto options = getOptions<fe::graph::SDPA_attributes>();
    options.set_generate_stats(has(LogSumExp));
    auto [result, logSumExp] =
        graph.sdpa(input(Query), input(Key), input(Value), options);
    output(result, Result);
    if (has(LogSumExp))
      output(logSumExp, LogSumExp);
  }

  void addBackward() {
    auto options = getOptions<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(attention.deterministic);
    if (has(BiasGrad))
      options.set_dbias(input(BiasGrad));
    auto [queryGrad, keyGrad, valueGrad] = graph.sdpa_backward(
        input(Query), input(Key), input(Value), input(Result),
        input(ResultGrad), input(LogSumExp), options);
    output(queryGrad, QueryGrad);
    output(keyGrad, KeyGrad);
    output(valueGrad, ValueGrad);
  }

  fe::graph::Graph &graph;
  const CudnnAttention &attention;
};

} // namespace

/// Runs frontend code, which reports errors both by value and by exception.
template <typename Body>
static absl::Status attempt(Body body) {
  try {
    fe::error_t error = body();
    return error.is_good() ? absl::OkStatus()
                           : absl::InternalError(error.get_message());
  } catch (const std::exception &exception) {
    return absl::InternalError(exception.what());
  }
}

void headwater::cuda::setCudnnLibraries(void *cudnn, void *cudaRuntime,
                                        void *driver) {
  fe::cudnn_dlhandle = cudnn;
  fe::cudaRuntimeLibrary = cudaRuntime;
  fe::driverLibrary = driver;
}

absl::StatusOr<std::string>
headwater::cuda::buildCudnnPlan(const CudnnAttention &attention) {
  std::vector<uint8_t> bytes;
  absl::Status status = attempt([&]() -> fe::error_t {
    cudnnHandle_t handle = nullptr;
    if (fe::detail::create_handle(&handle) != CUDNN_STATUS_SUCCESS)
      return {fe::error_code_t::HANDLE_ERROR, "cannot create a handle"};
    std::shared_ptr<cudnnContext> owner(handle, fe::detail::destroy_handle);

    fe::graph::Graph graph;
    GraphBuilder(graph, attention).build();
    fe::error_t error = graph.build(handle, {fe::HeurMode_t::A});
    return error.is_good() ? graph.serialize(bytes) : error;
  });
  if (!status.ok())
    return status;
  return std::string(bytes.begin(), bytes.end());
}

/// At each call the frontend copies some constants from a temporary vector into
/// the workspace, so a captured graph would read freed memory. This removes
/// those copies from a serialized plan, and returns what they would copy.
static std::vector<CudnnPlan::Constant> takeConstants(nlohmann::json &plan) {
  enum Action : int64_t { Copy = 0, Nothing = 2 };
  using Change = std::tuple<int64_t, int64_t, std::vector<float>>;
  nlohmann::json &field = plan.at("workspace_modifications");
  auto changes = field.get<std::unordered_map<int64_t, Change>>();

  std::vector<CudnnPlan::Constant> constants;
  for (auto &[uid, change] : changes) {
    auto &[action, offset, elements] = change;
    if (action != Copy)
      continue;
    action = Nothing;
    constants.insert(offset == 0 ? constants.begin() : constants.end(),
                     {uid, elements});
  }
  field = changes;
  return constants;
}

absl::StatusOr<std::shared_ptr<CudnnPlan>>
CudnnPlan::load(const std::string &serialized, cudnnHandle_t handle) {
  auto plan = std::make_shared<CudnnPlan>();
  plan->graph = std::make_shared<Graph>();
  absl::Status status = attempt([&] {
    auto fields = nlohmann::json::from_ubjson(serialized);
    plan->constants = takeConstants(fields);
    fe::error_t error =
        plan->graph->deserialize(handle, nlohmann::json::to_ubjson(fields));
    return error.is_good()
               ? plan->graph->get_workspace_size(plan->workspaceSize)
               : error;
  });
  if (!status.ok())
    return status;
  return plan;
}

absl::Status CudnnPlan::execute(cudnnHandle_t handle,
                                std::unordered_map<int64_t, void *> operands,
                                void *workspace) const {
  return attempt([&] { return graph->execute(handle, operands, workspace); });
}
