// Reads a folder of ONNX Runtime's training artifacts as one model: a forward
// graph whose initializers lie in the checkpoint.

#include "Errors.h"
#include "ModelFile.h"
#include "Structure.h"

#include "../Artifacts/Checkpoint.h"
#include "../Artifacts/Folder.h"

#include "headwater/Interpreter/Elements.h"
#include "headwater/Runtime/Entries.h"

#include <absl/status/status_macros.h>

#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// Erases the nodes and initializers that no output depends on.
static void prune(onnx::GraphProto &graph) {
  llvm::StringSet<> needed;
  for (const onnx::ValueInfoProto &output : graph.output())
    needed.insert(output.name());
  auto isNeeded = [&](const onnx::NodeProto &node) {
    return llvm::any_of(node.output(), [&](StringRef name) {
      return !name.empty() && needed.contains(name);
    });
  };
  for (const onnx::NodeProto &node : llvm::reverse(graph.node())) {
    if (!isNeeded(node))
      continue;
    needed.insert_range(node.input());
    needed.insert_range(getCaptures(node));
  }
  llvm::erase_if(*graph.mutable_node(), std::not_fn(isNeeded));
  llvm::erase_if(*graph.mutable_initializer(), [&](const auto &tensor) {
    return !needed.contains(tensor.name());
  });
}

/// Leaves the forward pass of a training model, and with `keepsUpdates` what it
/// does to running statistics.
static void dropGradients(onnx::ModelProto &model, bool keepsUpdates) {
  sortAndCheck(model);
  onnx::GraphProto &graph = *model.mutable_graph();
  llvm::StringSet<> dropped = {ort::kResetInput};
  for (const onnx::ValueInfoProto &input : graph.input()) {
    if (StringRef weight = input.name();
        weight.consume_back(ort::kBufferSuffix)) {
      dropped.insert(input.name());
      dropped.insert((weight + ort::kFlagSuffix).str());
    }
  }
  for (const onnx::NodeProto &node : graph.node())
    if (!keepsUpdates && node.op_type() == ort::kAccumulator)
      dropped.insert_range(node.output());
  eraseNamed(*graph.mutable_input(), dropped);
  eraseNamed(*graph.mutable_output(), dropped);
  prune(graph);
}

/// Undoes what ONNX Runtime does to a node for the sake of its gradient, and to
/// a BatchNormalization, whose statistics it leaves as outputs, for evaluation.
static void restoreStandardNode(onnx::NodeProto &node) {
  static constexpr struct {
    StringLiteral theirs, standard;
    int numOutputs;
  } kStandIns[] = {{"BatchNormInternal", "BatchNormalization", 3},
                   {"LSTMTraining", "LSTM", 3},
                   {"GRUTraining", "GRU", 2}};
  int numOutputs = node.output_size();
  for (const auto &standIn : kStandIns) {
    if (node.domain() == ort::kDomain && node.op_type() == standIn.theirs) {
      node.clear_domain();
      node.set_op_type(standIn.standard.str());
      numOutputs = standIn.numOutputs;
    }
  }
  for (const onnx::AttributeProto &attribute : node.attribute())
    if (node.op_type() == "BatchNormalization" &&
        attribute.name() == "training_mode" && attribute.i() == 0)
      numOutputs = 1;
  while (node.output_size() > numOutputs)
    node.mutable_output()->RemoveLast();
}

/// Calls the first output `loss`, if that name is free.
static void nameLoss(onnx::GraphProto &graph) {
  if (graph.output().empty())
    reject("the graph has no output for the loss");
  if (llvm::any_of(graph.node(), [](const onnx::NodeProto &node) {
        return llvm::is_contained(node.output(), "loss");
      }))
    return;
  onnx::NodeProto &alias = *graph.add_node();
  alias.set_op_type("Identity");
  alias.add_input(graph.output(0).name());
  alias.add_output("loss");
  graph.mutable_output(0)->set_name("loss");
}

void ModelFile::readArtifacts(StringRef path, Purpose purpose) {
  ort::Folder files = valueOrReject(ort::Folder::find(path.str()), path);
  bool evaluates = purpose != Purpose::Train && !files.evaluation.empty();
  const std::string &model = evaluates ? files.evaluation : files.training;
  try {
    parse(model);
    if (!evaluates)
      dropGradients(proto, /*keepsUpdates=*/purpose != Purpose::Merge);
    llvm::for_each(*proto.mutable_graph()->mutable_node(), restoreStandardNode);
    if (purpose != Purpose::Merge)
      nameLoss(*proto.mutable_graph());
  } catch (const Malformed &error) {
    reject("{0}: {1}", model, error.what());
  }

  auto checkpoint = valueOrReject(ort::readCheckpoint(files.checkpoint), path);
  onnx::GraphProto &graph = *proto.mutable_graph();
  llvm::StringSet<> names;
  auto add = [&](ArrayRef<onnx::TensorProto> weights, Role role) {
    for (const onnx::TensorProto &weight : weights) {
      names.insert(weight.name());
      roles[weight.name()] = role;
      *graph.add_initializer() = weight;
    }
  };
  add(checkpoint.trained, Role::Parameter);
  add(checkpoint.frozen, Role::Buffer);
  int numInputs = graph.input_size();
  eraseNamed(*graph.mutable_input(), names);
  if (numInputs == graph.input_size())
    reject("no input of {0} is a weight in {1}", model, files.checkpoint);
  proto.set_ir_version(std::max<int64_t>(proto.ir_version(), 4));
}

absl::StatusOr<NamedTensors>
headwater::readOptimizerState(const std::string &folder) {
  ABSL_ASSIGN_OR_RETURN(ort::Folder files, ort::Folder::find(folder));
  ABSL_ASSIGN_OR_RETURN(auto checkpoint, ort::readCheckpoint(files.checkpoint));
  NamedTensors states;
  if (checkpoint.means.empty())
    return states;
  auto getCorrection = [&](double beta) {
    return makeTensor(DType::F32, {},
                      std::vector{1 - std::pow(beta, checkpoint.steps)});
  };
  states[std::string(kCorrections[0])] = getCorrection(ort::kBeta1);
  states[std::string(kCorrections[1])] = getCorrection(ort::kBeta2);

  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<GraphDialect>();
  try {
    ModelFile file(folder);
    for (const onnx::TensorProto &mean : checkpoint.means)
      states[mean.name() + std::string(kMeanSuffix)] =
          file.read(mean, &context);
    for (const onnx::TensorProto &variance : checkpoint.variances)
      states[variance.name() + std::string(kVarianceSuffix)] =
          file.read(variance, &context);
  } catch (const std::runtime_error &error) {
    return absl::InvalidArgumentError(files.checkpoint +
                                      ": a moment is damaged: " + error.what());
  }
  return states;
}
