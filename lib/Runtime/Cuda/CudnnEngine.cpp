#include "CudnnEngine.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

// Newer headers would rather be given the device's properties than a handle.
#pragma clang diagnostic ignored "-Wdeprecated-declarations"

using namespace headwater;
using namespace headwater::cuda;
using enum ConvolutionGeometry::Part;

/// An engine that needs more scratch than this, and than the kernel's size in
/// float32, is a last resort.
static constexpr int64_t kModestWorkspaceBytes = int64_t{128} << 20;

//===----------------------------------------------------------------------===//
// Descriptors
//===----------------------------------------------------------------------===//

CudnnDescriptor::CudnnDescriptor(const Cudnn &cudnn,
                                 cudnnBackendDescriptorType_t type)
    : cudnn(&cudnn) {
  cudnnBackendDescriptor_t created = nullptr;
  result = cudnn.cudnnBackendCreateDescriptor(type, &created);
  if (isOk())
    descriptor.reset(created, cudnn.cudnnBackendDestroyDescriptor);
}

CudnnDescriptor &CudnnDescriptor::set(cudnnBackendAttributeName_t name,
                                      const CudnnDescriptor &part) {
  if (isOk())
    result = part.result;
  parts.push_back(part);
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
}

CudnnDescriptor &CudnnDescriptor::finalize() {
  if (isOk())
    result = cudnn->cudnnBackendFinalize(get());
  return *this;
}

std::vector<CudnnDescriptor>
CudnnDescriptor::readParts(cudnnBackendAttributeName_t name,
                           cudnnBackendDescriptorType_t type, int64_t most) {
  std::vector<CudnnDescriptor> found;
  std::vector<cudnnBackendDescriptor_t> pointers;
  while (std::ssize(found) < most) {
    pointers.push_back(found.emplace_back(*cudnn, type).get());
    found.back().parts = {*this};
  }
  found.erase(
      found.begin() +
          std::ssize(read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, pointers)),
      found.end());
  return found;
}

//===----------------------------------------------------------------------===//
// The graph
//===----------------------------------------------------------------------===//

static int64_t getAlignment(const ConvolutionArray &array) {
  return int64_t{1} << std::countr_zero(array.address | 16);
}

static int64_t getIdentifier(int part) { return part + 1; }

/// cuDNN has no convolution of one axis, so that gets a height of 1.
template <typename Get>
static std::vector<int64_t> listSpatial(const BoundConvolution &op,
                                        int64_t height, Get get) {
  std::vector<int64_t> values(op.spatialAxes == 1 ? 1 : 0, height);
  for (int axis = 0; axis < op.spatialAxes; ++axis)
    values.push_back(get(axis));
  return values;
}

static CudnnDescriptor describeArray(const BoundConvolution &op,
                                     const Cudnn &cudnn, int part) {
  const ConvolutionArray &array = op.arrays[part];
  std::vector<int64_t> sizes =
      listSpatial(op, 1, [&](int axis) { return array.sizes[axis + 2]; });
  std::vector<int64_t> strides =
      listSpatial(op, array.sizes[2] * array.strides[2],
                  [&](int axis) { return array.strides[axis + 2]; });
  sizes.insert(sizes.begin(), array.sizes, array.sizes + 2);
  strides.insert(strides.begin(), array.strides, array.strides + 2);
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  if (op.dtype != DType::F32)
    type = op.dtype == DType::F16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return CudnnDescriptor(cudnn, CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, getIdentifier(part))
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64,
           getAlignment(array))
      .finalize();
}

static CudnnDescriptor describeWindow(const BoundConvolution &op,
                                      const Cudnn &cudnn) {
  return CudnnDescriptor(cudnn, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
           CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
           CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64,
           int64_t{std::max(op.spatialAxes, 2)})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64,
           listSpatial(op, 0, [&](int axis) { return op.pads[axis]; }))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64,
           listSpatial(op, 0, [&](int axis) { return op.getEndPad(axis); }))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64,
           listSpatial(op, 1, [&](int axis) { return op.dilations[axis]; }))
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64,
           listSpatial(op, 1, [&](int axis) { return op.strides[axis]; }))
      .finalize();
}

static CudnnDescriptor describeGraph(const BoundConvolution &op,
                                     const Cudnn &cudnn, cudnnHandle_t handle) {
  struct Names {
    cudnnBackendDescriptorType_t operation;
    cudnnBackendAttributeName_t alpha, beta, window, input, kernel, output;
  };
  // By the part that is the result.
  static constexpr Names kNames[] = {
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}};
  const Names &names = kNames[op.result];
  CudnnDescriptor operation(cudnn, names.operation);
  operation.set(names.input, describeArray(op, cudnn, Input))
      .set(names.kernel, describeArray(op, cudnn, Kernel))
      .set(names.output, describeArray(op, cudnn, Output))
      .set(names.window, describeWindow(op, cudnn))
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
      .finalize();
  return CudnnDescriptor(cudnn, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize();
}

std::string headwater::cuda::describeKind(const BoundConvolution &op) {
  std::string kind =
      fmt::format("{} tf32={} part={} axes={} groups={} kernel={} {} {} {}",
                  headwater::getName(op.dtype), op.allowTf32, int{op.result},
                  op.spatialAxes, op.groups, op.arrays[Kernel].sizes,
                  op.strides, op.dilations, op.pads);
  for (const ConvolutionArray &array : op.arrays)
    kind += fmt::format(" {} {}", array.strides[1] == 1, getAlignment(array));
  return kind;
}

//===----------------------------------------------------------------------===//
// Engines
//===----------------------------------------------------------------------===//

namespace {
struct Candidate {
  std::string name;
  CudnnDescriptor configuration;
  /// Such an engine takes up to a second to build.
  bool needsCompiling;
  bool isDeterministic;
};
} // namespace

static bool isExactEnough(const BoundConvolution &op,
                          cudnnBackendNumericalNote_t note) {
  switch (note) {
  case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
    return op.dtype != DType::F32 || op.allowTf32;
  case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
  case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
  case CUDNN_NUMERICAL_NOTE_FFT:
  case CUDNN_NUMERICAL_NOTE_WINOGRAD:
    return false;
  default:
    return true;
  }
}

/// Gives nothing for a configuration that must not be used.
static std::optional<Candidate> examine(const BoundConvolution &op,
                                        CudnnDescriptor configuration) {
  std::vector<CudnnDescriptor> engines = configuration.readParts(
      CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  if (engines.empty())
    return std::nullopt;
  // A newer cuDNN may have more kinds of notes and knobs than these headers.
  constexpr size_t most = 64;
  CudnnDescriptor &engine = engines.front();
  std::vector<cudnnBackendNumericalNote_t> notes =
      engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                  std::vector<cudnnBackendNumericalNote_t>(most));
  for (cudnnBackendNumericalNote_t note : notes)
    if (!isExactEnough(op, note))
      return std::nullopt;
  std::vector<cudnnBackendBehaviorNote_t> behaviours =
      engine.read(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                  std::vector<cudnnBackendBehaviorNote_t>(most));
  std::string name = fmt::format(
      "{}", fmt::join(engine.read(CUDNN_ATTR_ENGINE_GLOBAL_INDEX,
                                  CUDNN_TYPE_INT64, std::vector<int64_t>(1)),
                      ""));
  if (!engine.isOk())
    return std::nullopt;

  for (CudnnDescriptor &knob :
       CudnnDescriptor(configuration)
           .readParts(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                      CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, most)) {
    for (cudnnBackendKnobType_t type :
         knob.read(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE,
                   std::vector<cudnnBackendKnobType_t>(1)))
      name += fmt::format(" {}", static_cast<int>(type));
    for (int64_t value : knob.read(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE,
                                   CUDNN_TYPE_INT64, std::vector<int64_t>(1)))
      name += fmt::format("={}", value);
  }
  return Candidate{
      name, configuration,
      std::ranges::count(behaviours, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) >
          0,
      std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) == 0};
}

static std::vector<Candidate> listCandidates(const BoundConvolution &op,
                                             const Cudnn &cudnn,
                                             const CudnnDescriptor &graph) {
  std::vector<Candidate> candidates;
  for (cudnnBackendHeurMode_t mode :
       {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    CudnnDescriptor heuristic(cudnn, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .finalize();
    int64_t count = 0;
    if (heuristic.isOk())
      cudnn.cudnnBackendGetAttribute(
          heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
          CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr);
    for (CudnnDescriptor &configuration :
         heuristic.readParts(CUDNN_ATTR_ENGINEHEUR_RESULTS,
                             CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count))
      if (std::optional<Candidate> candidate = examine(op, configuration))
        candidates.push_back(std::move(*candidate));
  }
  return candidates;
}

absl::StatusOr<std::vector<CudnnEngine>>
headwater::cuda::buildEngines(const BoundConvolution &op, const Cudnn &cudnn,
                              cudnnHandle_t handle, size_t most,
                              std::string_view favourite, bool deterministic) {
  CudnnDescriptor graph = describeGraph(op, cudnn, handle);
  ABSL_RETURN_IF_ERROR(graph.getStatus());
  std::vector<Candidate> candidates = listCandidates(op, cudnn, graph);
  if (deterministic)
    std::erase_if(candidates, std::not_fn(&Candidate::isDeterministic));
  // The only good engines for a depthwise convolution are compiled on the spot.
  // Any other has ready ones that are as good.
  bool mayCompile = op.groups > 1 && op.getFlops() >= kMinTunedFlops;
  std::ranges::stable_sort(candidates, {}, [&](const Candidate &candidate) {
    return std::pair(candidate.name != favourite,
                     candidate.needsCompiling && !mayCompile);
  });

  int64_t modest =
      std::max(kModestWorkspaceBytes, 4 * op.arrays[Kernel].count());
  std::vector<CudnnEngine> engines, greedy;
  for (Candidate &candidate : candidates) {
    if (engines.size() == most)
      break;
    if (candidate.needsCompiling && !std::exchange(mayCompile, false) &&
        !engines.empty())
      continue;
    CudnnDescriptor plan(cudnn, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, candidate.configuration)
        .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .finalize();
    for (int64_t size : plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                  CUDNN_TYPE_INT64, std::vector<int64_t>(1)))
      (size <= modest ? engines : greedy)
          .push_back({candidate.name, plan, size});
  }
  if (!engines.empty())
    return engines;
  if (greedy.empty())
    return absl::UnimplementedError("cuDNN has no engine for it");
  return std::vector{std::ranges::min(greedy, {}, &CudnnEngine::workspaceSize)};
}

absl::StatusOr<Step> CudnnEngine::bind(const BoundConvolution &op,
                                       const Cudnn &cudnn, cudnnHandle_t handle,
                                       Arena &workspace) const {
  ABSL_RETURN_IF_ERROR(workspace.grow(workspaceSize));
  std::vector<int64_t> identifiers;
  std::vector<void *> pointers;
  for (int part : {Input, Kernel, Output}) {
    identifiers.push_back(getIdentifier(part));
    pointers.push_back(reinterpret_cast<void *>(op.arrays[part].address));
  }
  CudnnDescriptor operands(cudnn, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  operands
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers)
      .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, identifiers)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
           reinterpret_cast<void *>(workspace.getAddress()))
      .finalize();
  ABSL_RETURN_IF_ERROR(operands.getStatus());
  return Step{"cuDNN", [&cudnn, handle, plan = plan, operands] {
                return cudnn.check(cudnn.cudnnBackendExecute(handle, plan.get(),
                                                             operands.get()));
              }};
}
