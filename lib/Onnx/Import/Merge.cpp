// Puts trained weights back into the file that they came from.

#include "../Artifacts/Checkpoint.h"
#include "../Artifacts/Folder.h"
#include "Errors.h"
#include "InnerWeights.h"
#include "Sharing.h"

#include "headwater/Interpreter/Elements.h"
#include "headwater/Interpreter/Interpreter.h"
#include "headwater/Onnx/Onnx.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

#include <absl/status/status_macros.h>

#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
class Merger {
public:
  /// With `onlyCheckpoint`, nothing may change but the weights that it holds.
  Merger(ModelFile &file, const NamedTensors &weights, bool onlyCheckpoint,
         MLIRContext &context)
      : file(file), weights(weights), onlyCheckpoint(onlyCheckpoint),
        context(&context) {}

  /// Takes the initializers out of the file's graph, and returns them.
  std::vector<Initializer> run();

private:
  /// The new elements of `old`, in its type, if `name` has any.
  std::optional<Tensor> findReplacement(const onnx::TensorProto &old,
                                        const std::string &name);
  void mergeInPlace(onnx::TensorProto &old, const std::string &name);

  ModelFile &file;
  const NamedTensors &weights;
  bool onlyCheckpoint;
  MLIRContext *context;
  llvm::StringSet<> merged;
};
} // namespace

static void requireInCheckpoint(const ModelFile &file, StringRef name) {
  if (!file.getRoles().contains(name))
    reject("a new folder keeps the models, but '{0}' is a part of them, and "
           "not of the checkpoint; write an .onnx file instead",
           name);
}

std::optional<Tensor> Merger::findReplacement(const onnx::TensorProto &old,
                                              const std::string &name) {
  auto found = weights.find(name);
  ArrayType type = getType(old, context);
  if (found == weights.end() || !type)
    return std::nullopt;
  const Tensor &tensor = found->second;
  DType dtype = getDType(type.getElementType());
  if (!llvm::equal(old.dims(), tensor.getShape()) ||
      (dtype != tensor.getDType() &&
       !(isFloat(dtype) && isFloat(tensor.getDType()))))
    reject("weight '{0}' is {1}{2}, but is given as {3}", name,
           headwater::getName(dtype), toString(type.getShape()),
           tensor.describe());
  merged.insert(name);
  Tensor converted = tensor;
  if (dtype != tensor.getDType()) {
    std::vector<double> given = readDoubles(tensor);
    converted = makeTensor(dtype, tensor.getShape(), given);
    for (auto [before, after] : llvm::zip_equal(given, readDoubles(converted)))
      if (std::isinf(after) && !std::isinf(before))
        reject("weight '{0}' is {1}, which cannot hold {2}", name,
               headwater::getName(dtype), before);
  }
  if (onlyCheckpoint && !file.getRoles().contains(name) &&
      !llvm::equal(converted.getBytes(), file.view(old, context).getBytes()))
    requireInCheckpoint(file, name);
  return converted;
}

/// What describes a tensor, without its elements.
static onnx::TensorProto getHeader(const onnx::TensorProto &tensor) {
  onnx::TensorProto header;
  if (tensor.has_name())
    header.set_name(tensor.name());
  if (tensor.has_doc_string())
    header.set_doc_string(tensor.doc_string());
  header.set_data_type(tensor.data_type());
  *header.mutable_dims() = tensor.dims();
  *header.mutable_metadata_props() = tensor.metadata_props();
  return header;
}

void Merger::mergeInPlace(onnx::TensorProto &old, const std::string &name) {
  if (std::optional<Tensor> tensor = findReplacement(old, name)) {
    old = getHeader(old);
    old.set_raw_data(tensor->getBytes().data(), tensor->getBytes().size());
  }
}

std::vector<Initializer> Merger::run() {
  onnx::GraphProto &graph = *file.getProto().mutable_graph();
  for (const InnerTensor &inner : findInnerTensors(graph))
    mergeInPlace(*inner.tensor, inner.name);

  std::vector<Initializer> initializers;
  google::protobuf::RepeatedPtrField<onnx::TensorProto> kept;
  for (onnx::TensorProto &old : *graph.mutable_initializer()) {
    std::optional<Tensor> tensor = findReplacement(old, old.name());
    std::optional<ModelFile::Region> region = file.locate(old, context);
    if (!tensor && region) {
      initializers.emplace_back(
          getHeader(old), region->file->share(region->offset), region->length);
    } else if (getType(old, context)) {
      initializers.emplace_back(old.name(),
                                tensor ? *tensor : file.read(old, context));
      initializers.back().header = getHeader(old);
    } else {
      kept.Add(std::move(old));
    }
  }
  *graph.mutable_initializer() = std::move(kept);

  // A sparse weight that has been trained is dense.
  auto &sparse = *graph.mutable_sparse_initializer();
  for (auto it = sparse.begin(); it != sparse.end();) {
    onnx::TensorProto header = getHeader(it->values());
    *header.mutable_dims() = it->dims();
    std::optional<Tensor> tensor = findReplacement(header, header.name());
    if (tensor)
      initializers.emplace_back(header.name(), *tensor);
    it = tensor ? sparse.erase(it) : std::next(it);
  }

  for (onnx::NodeProto &node : *graph.mutable_node()) {
    if (getConstantTensor(node))
      mergeInPlace(*node.mutable_attribute(0)->mutable_t(), node.output(0));
    file.embed(node, context);
  }
  for (onnx::FunctionProto &function : *file.getProto().mutable_functions())
    for (onnx::NodeProto &node : *function.mutable_node())
      file.embed(node, context);

  for (const auto &[name, tensor] : weights)
    if (!merged.contains(name))
      reject("the model has no weight named '{0}'", name);
  return initializers;
}

/// Writes the artifacts in `source` again, with a checkpoint of `initializers`.
static absl::Status writeArtifacts(const ModelFile &file,
                                   ArrayRef<Initializer> initializers,
                                   const std::string &source,
                                   const std::string &output) {
  ort::Checkpoint<Initializer> checkpoint;
  for (const Initializer &weight : initializers)
    if (auto role = file.getRoles().find(weight.header.name());
        role != file.getRoles().end())
      (role->second == Role::Parameter ? checkpoint.trained : checkpoint.frozen)
          .push_back(weight);
  ABSL_ASSIGN_OR_RETURN(ort::Folder names, ort::Folder::find(source));
  OutputFiles files;
  ABSL_RETURN_IF_ERROR(ort::copyModels(files, names, output));
  ABSL_RETURN_IF_ERROR(ort::addCheckpoint(
      files, checkpoint,
      (output + "/" + llvm::sys::path::filename(names.checkpoint)).str()));
  return files.commit();
}

static bool writesFolder(StringRef path, StringRef output) {
  return llvm::sys::fs::is_directory(path) && !isOnnxPath(output);
}

static void checkSharing(StringRef path, StringRef output,
                         const WeightSharing &sharing) {
  if (llvm::sys::fs::is_directory(path) && !sharing.untie.empty())
    reject("--untie cannot match a weight's uses in the training model with "
           "those in the evaluation model; untie it when the artifacts are "
           "made");
  if (writesFolder(path, output) && !sharing.tie.empty())
    reject("a new folder keeps the models, which --tie would change; write an "
           ".onnx file instead");
}

LogicalResult headwater::checkMergeable(StringRef path,
                                        ArrayRef<std::string> names,
                                        StringRef output, MLIRContext &context,
                                        const WeightSharing &sharing) {
  // Any other model takes back what was imported from it.
  if (!llvm::sys::fs::is_directory(path))
    return success();
  return reportErrors(path, context, [&] {
    checkSharing(path, output, sharing);
    ModelFile file(path, ModelFile::Purpose::Merge);
    if (writesFolder(path, output))
      for (StringRef name : names)
        requireInCheckpoint(file, name);
  });
}

LogicalResult headwater::mergeWeights(StringRef path,
                                      const NamedTensors &weights,
                                      StringRef output, MLIRContext &context,
                                      const WeightSharing &sharing) {
  context.loadDialect<GraphDialect>();
  absl::Status written;
  if (failed(reportErrors(path, context, [&] {
        checkSharing(path, output, sharing);
        ModelFile file(path, ModelFile::Purpose::Merge);
        changeSharing(file, sharing, &context);
        for (const Twin &copy : findCopies(file, &context))
          if (weights.contains(copy.original) && !weights.contains(copy.name))
            emitWarning(UnknownLoc::get(&context))
                << "'" << copy.name << "' stays a copy of the old '"
                << copy.original
                << "'; if they were trained as one, give --tie here too";
        std::vector<Initializer> initializers =
            Merger(file, weights, writesFolder(path, output), context).run();
        written =
            writesFolder(path, output)
                ? writeArtifacts(file, initializers, path.str(), output.str())
                : writeModel(std::move(file.getProto()), initializers,
                             output.str());
      })))
    return failure();
  if (!written.ok())
    return emitError(UnknownLoc::get(&context)) << StringRef(written.message());
  return success();
}
