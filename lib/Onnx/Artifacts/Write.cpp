// Turns two exported graphs into ONNX Runtime's training and evaluation models.
//
// The API feeds both the same weights in the same order, after the user's
// inputs. It hides the inputs and outputs that are named like gradients.

#include "Checkpoint.h"
#include "Folder.h"

#include "../Export/Export.h"
#include "../Export/Network.h"
#include "../Import/Structure.h"

#include "headwater/Dialect/Graph/Names.h"

#include <absl/status/status_macros.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::ort;
using exporter::ExportedModel;
using onnx_import::eraseNamed;

/// The newest that the last release of onnxruntime-training reads.
static constexpr int64_t kLastOpset = 21, kLastIrVersion = 10;

namespace {
/// What the results of a training graph are for.
struct Results {
  llvm::StringSet<> outputs, trained;
  /// The result that is the next value of each running statistic.
  llvm::StringMap<std::string> updates;
};
} // namespace

/// Puts the loss first, and drops the gradients that are zero, as training
/// does. Only the weights that keep a gradient stay parameters.
static FailureOr<Results> sortResults(Model model, StringRef lossName) {
  FailureOr<Model::Result> loss = findOutput(model, lossName);
  if (failed(loss))
    return failure();
  Location loc = model.getFunction().getLoc();
  if (typeOf(loss->value).getNumElements() != 1)
    return emitError(loc) << "'" << loss->name << "' is no loss: its shape is "
                          << toString(shapeOf(loss->value))
                          << "; attach one with --loss";
  llvm::StringMap<BlockArgument> arguments = indexArguments(model);
  Results sorted;
  SmallVector<Model::Result> kept = {*loss};
  sorted.outputs.insert(loss->name);
  for (const Model::Result &result : model.getResults()) {
    StringRef name = result.name;
    BlockArgument source =
        name.consume_back(kGradientSuffix) ? arguments.lookup(name) : nullptr;
    if (source && getRole(source) == Role::Input)
      return emitError(loc) << "ONNX Runtime's training API has no gradient by "
                               "an input, such as '"
                            << name << "'";
    if (result.name == loss->name || (source && getSplat(result.value) == 0))
      continue;
    if (source)
      sorted.trained.insert(name);
    else if (!result.updates.empty())
      sorted.updates[result.updates] = result.name;
    else
      sorted.outputs.insert(result.name);
    kept.push_back(result);
  }
  if (sorted.trained.empty())
    return emitError(loc) << "there is nothing to train: '" << loss->name
                          << "' depends on none of the chosen weights";
  model.setResults(kept);
  for (BlockArgument argument : model.getArguments())
    if (getRole(argument) == Role::Parameter &&
        !sorted.trained.contains(graph::getName(argument)))
      setRole(argument, Role::Buffer);
  return sorted;
}

static onnx::ValueInfoProto describeLike(const onnx::TensorProto &weight,
                                         const std::string &name) {
  return exporter::describe(name, static_cast<DType>(weight.data_type()),
                            Shape(weight.dims().begin(), weight.dims().end()));
}

/// Makes inputs of the weights in `checkpoint`, and leaves only `outputs`, of
/// which `loss` comes first.
static void adaptInterface(ExportedModel &model,
                           const Checkpoint<Initializer> &checkpoint,
                           const llvm::StringSet<> &outputs, StringRef loss) {
  auto weights =
      llvm::concat<const Initializer>(checkpoint.trained, checkpoint.frozen);
  llvm::StringSet<> names;
  for (const Initializer &weight : weights)
    names.insert(weight.header.name());
  onnx::GraphProto &graph = *model.proto.mutable_graph();
  eraseNamed(*graph.mutable_input(), names);
  for (const Initializer &weight : weights)
    *graph.add_input() = describeLike(weight.header, weight.header.name());
  llvm::erase_if(model.weights, [&](const Initializer &weight) {
    return names.contains(weight.header.name());
  });

  auto all = std::move(*graph.mutable_output());
  graph.clear_output();
  std::stable_partition(all.begin(), all.end(),
                        [&](const auto &info) { return info.name() == loss; });
  for (const onnx::ValueInfoProto &info : all)
    *(outputs.contains(info.name()) ? graph.add_output()
                                    : graph.add_value_info()) = info;
  if (model.opset <= kLastOpset)
    model.proto.set_ir_version(
        std::min(model.proto.ir_version(), kLastIrVersion));
}

/// Sums each gradient into its buffer, and overwrites each running statistic.
static void addAccumulators(onnx::ModelProto &model,
                            const Checkpoint<Initializer> &checkpoint,
                            const Results &results) {
  onnx::GraphProto &graph = *model.mutable_graph();
  auto add = [&](const std::string &weight, ArrayRef<std::string> inputs) {
    onnx::NodeProto &node = *graph.add_node();
    node.set_op_type(kAccumulator);
    node.set_domain(kDomain);
    node.set_name(weight + kFlagSuffix);
    node.mutable_input()->Add(inputs.begin(), inputs.end());
    node.add_output(node.name());
    *graph.add_output() = exporter::describe(node.name(), DType::Bool, {1});
  };
  for (const Initializer &weight : checkpoint.trained) {
    const std::string &name = weight.header.name();
    *graph.add_input() = describeLike(weight.header, name + kBufferSuffix);
    add(name,
        {name + kBufferSuffix, name + kGradientSuffix.str(), kResetInput});
  }
  *graph.add_input() = exporter::describe(kResetInput, DType::Bool, {1});
  for (const Initializer &weight : checkpoint.frozen) {
    const std::string &name = weight.header.name();
    if (!results.updates.contains(name))
      continue;
    onnx::TensorProto &overwrite = *graph.add_initializer();
    overwrite.set_name(name + ".overwrite");
    overwrite.set_data_type(onnx::TensorProto::BOOL);
    overwrite.add_int32_data(1);
    add(name, {name, results.updates.lookup(name), overwrite.name()});
  }

  if (llvm::none_of(model.opset_import(), [](const auto &opset) {
        return opset.domain() == kDomain;
      })) {
    onnx::OperatorSetIdProto &opset = *model.add_opset_import();
    opset.set_domain(kDomain);
    opset.set_version(1);
  }
}

static absl::Status write(ExportedModel training, ExportedModel evaluation,
                          const Checkpoint<Initializer> &checkpoint,
                          const OptimizerSettings &settings,
                          const std::string &path) {
  Folder names = Folder::name(path);
  ABSL_RETURN_IF_ERROR(makeFolder(path));
  OutputFiles files;
  ABSL_RETURN_IF_ERROR(addCheckpoint(files, checkpoint, names.checkpoint));
  ABSL_RETURN_IF_ERROR(
      addModel(files, buildOptimizerModel(settings), {}, names.optimizer));
  ABSL_RETURN_IF_ERROR(addModel(files, std::move(evaluation.proto),
                                evaluation.weights, names.evaluation));
  ABSL_RETURN_IF_ERROR(addModel(files, std::move(training.proto),
                                training.weights, names.training));
  return files.commit();
}

LogicalResult headwater::exportArtifacts(ModuleOp training, ModuleOp evaluation,
                                         StringRef loss,
                                         const OptimizerSettings &settings,
                                         const std::string &folder) {
  FailureOr<Model::Result> chosen = findOutput(Model::get(evaluation), loss);
  if (failed(chosen))
    return failure();
  OwningOpRef<ModuleOp> copy = training.clone();
  FailureOr<Results> results = sortResults(Model::get(*copy), chosen->name);
  if (failed(results))
    return failure();
  FailureOr<ExportedModel> trainer = exporter::convert(*copy, folder);
  if (failed(trainer))
    return failure();
  FailureOr<ExportedModel> evaluator = exporter::convert(evaluation, folder);
  if (failed(evaluator))
    return failure();

  Location nowhere = UnknownLoc::get(training.getContext());
  Checkpoint<Initializer> checkpoint;
  for (const Initializer &weight : trainer->weights) {
    bool isSingle = weight.header.data_type() == onnx::TensorProto::FLOAT;
    bool isTrained = results->trained.contains(weight.header.name());
    if (isTrained && !isSingle)
      return emitError(nowhere)
             << "ONNX Runtime's training API takes weights in float32, which '"
             << weight.header.name() << "' is not";
    if (isSingle)
      (isTrained ? checkpoint.trained : checkpoint.frozen).push_back(weight);
  }
  if (trainer->opset > kLastOpset)
    emitWarning(nowhere) << folder
                         << ": onnxruntime-training 1.19 reads opsets "
                         << "up to " << kLastOpset << ", not "
                         << trainer->opset;

  adaptInterface(*trainer, checkpoint, results->outputs, chosen->name);
  adaptInterface(*evaluator, checkpoint, results->outputs, chosen->name);
  addAccumulators(trainer->proto, checkpoint, *results);
  absl::Status status = write(std::move(*trainer), std::move(*evaluator),
                              checkpoint, settings, folder);
  if (!status.ok())
    return emitError(nowhere) << std::string(status.message());
  return success();
}
