#include "Sharing.h"

#include "Errors.h"
#include "Structure.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::onnx_import;
using onnx::TensorProto;

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

namespace {
/// The bytes of a matrix, where they lie.
struct Matrix {
  Matrix(std::string name, const Tensor &elements)
      : name(std::move(name)), elements(elements), rows(elements.getShape()[0]),
        columns(elements.getShape()[1]),
        width(getByteWidth(elements.getDType())),
        bytes(reinterpret_cast<const char *>(elements.getBytes().data()),
              elements.getBytes().size()) {}

  StringRef at(int64_t row, int64_t column) const {
    return {bytes.data() + (row * columns + column) * width, width};
  }

  std::string name;
  Tensor elements;
  int64_t rows, columns;
  size_t width;
  StringRef bytes;
};
} // namespace

/// What a matrix has in common with its transpose, from a few of its pages.
/// Empty if that looks like a first value, such as zeros.
static std::string getFingerprint(const Matrix &matrix) {
  constexpr int64_t samples = 4;
  auto [fewer, more] = std::minmax(matrix.rows, matrix.columns);
  StringRef last = matrix.at(matrix.rows - 1, matrix.columns - 1);
  std::string text =
      llvm::formatv("{0} {1} {2} {3}", getName(matrix.elements.getDType()),
                    fewer, more, last);
  bool varies = false;
  for (int64_t i : llvm::seq(std::min(fewer, samples))) {
    text += matrix.at(i, i);
    varies |= matrix.at(i, i) != last;
  }
  return varies ? text : "";
}

static bool isTranspose(const Matrix &lhs, const Matrix &rhs) {
  constexpr int64_t band = 32;
  if (lhs.rows != rhs.columns)
    return false;
  for (int64_t top = 0; top < lhs.rows; top += band)
    for (int64_t column : llvm::seq(lhs.columns))
      for (int64_t row : llvm::seq(top, std::min(top + band, lhs.rows)))
        if (lhs.at(row, column) != rhs.at(column, row))
          return false;
  return true;
}

static bool isFloatWeight(const TensorProto &tensor) {
  return llvm::is_contained({TensorProto::FLOAT, TensorProto::DOUBLE,
                             TensorProto::FLOAT16, TensorProto::BFLOAT16},
                            tensor.data_type()) &&
         tensor.dims_size() > 0;
}

std::vector<Twin> onnx_import::findCopies(ModelFile &file,
                                          MLIRContext *context) {
  std::vector<Twin> copies;
  llvm::StringMap<Matrix> originals;
  for (const TensorProto &tensor : file.getProto().graph().initializer()) {
    if (!isFloatWeight(tensor) || tensor.dims_size() != 2 ||
        std::min(tensor.dims(0), tensor.dims(1)) < 2)
      continue;
    Matrix matrix(tensor.name(), file.view(tensor, context));
    std::string fingerprint = getFingerprint(matrix);
    if (fingerprint.empty())
      continue;
    auto [entry, isNew] = originals.try_emplace(fingerprint, matrix);
    if (isNew)
      continue;
    const Matrix &original = entry->second;
    bool isEqual =
        matrix.rows == original.rows && matrix.bytes == original.bytes;
    if (isEqual || isTranspose(matrix, original))
      copies.push_back({matrix.name, original.name, !isEqual});
  }
  return copies;
}

/// The twins of which `pattern` matches either name.
static SmallVector<Twin> choose(ArrayRef<Twin> twins, StringRef pattern) {
  return llvm::filter_to_vector(twins, [&](const Twin &twin) {
    return matches(pattern, twin.name) || matches(pattern, twin.original);
  });
}

/// Puts a node in the place of each of the chosen copies.
static void tie(onnx::GraphProto &graph, ArrayRef<Twin> copies,
                ArrayRef<std::string> patterns) {
  llvm::StringSet<> tied;
  google::protobuf::RepeatedPtrField<onnx::NodeProto> nodes;
  for (const std::string &pattern : patterns) {
    SmallVector<Twin> chosen = choose(copies, pattern);
    if (chosen.empty())
      reject("cannot tie '{0}': in the main graph, no matrix of that name "
             "equals another, or its transpose",
             pattern);
    for (const Twin &copy : chosen) {
      if (!tied.insert(copy.name).second)
        continue;
      onnx::NodeProto &node = *nodes.Add();
      node.set_op_type(copy.isTransposed ? "Transpose" : "Identity");
      node.add_input(copy.original);
      node.add_output(copy.name);
    }
  }
  eraseNamed(*graph.mutable_initializer(), tied);
  eraseNamed(*graph.mutable_input(), tied);
  for (onnx::NodeProto &node : *graph.mutable_node())
    nodes.Add(std::move(node));
  *graph.mutable_node() = std::move(nodes);
}

//===----------------------------------------------------------------------===//
// Weights with several uses
//===----------------------------------------------------------------------===//

static bool isIdentity(const onnx::NodeProto &node) {
  return node.op_type() == "Identity" && getDomain(node.domain()).empty() &&
         node.input_size() == 1 && node.output_size() == 1;
}

/// For each float initializer, the positions of the nodes that read its
/// elements.
static llvm::StringMap<SmallVector<int, 2>>
findReaders(const onnx::GraphProto &graph) {
  llvm::StringMap<SmallVector<int, 2>> readers;
  for (const TensorProto &tensor : graph.initializer())
    if (isFloatWeight(tensor))
      readers.try_emplace(tensor.name());
  for (int index : llvm::seq(graph.node_size())) {
    const onnx::NodeProto &node = graph.node(index);
    if (node.op_type() == "Shape" || node.op_type() == "Size")
      continue;
    for (const std::string &name : node.input())
      if (auto found = readers.find(name);
          found != readers.end() &&
          (found->second.empty() || found->second.back() != index))
        found->second.push_back(index);
  }
  return readers;
}

std::vector<Twin> onnx_import::findAliases(const onnx::GraphProto &graph) {
  llvm::StringMap<SmallVector<int, 2>> readers = findReaders(graph);
  std::vector<Twin> aliases;
  for (const onnx::NodeProto &node : graph.node())
    if (isIdentity(node))
      if (auto found = readers.find(node.input(0));
          found != readers.end() && found->second.size() > 1)
        aliases.push_back({node.output(0), node.input(0)});
  return aliases;
}

llvm::StringSet<> onnx_import::findShared(const onnx::GraphProto &graph) {
  llvm::StringSet<> shared;
  for (const auto &[name, nodes] : findReaders(graph))
    if (nodes.size() > 1)
      shared.insert(name);
  return shared;
}

/// Makes each reader of a matching weight, but the first, read a new name.
static SmallVector<Twin> renameUses(onnx::GraphProto &graph,
                                    StringRef pattern) {
  llvm::StringMap<SmallVector<int, 2>> readers = findReaders(graph);
  SmallVector<Twin> renamed;
  for (const TensorProto &tensor : graph.initializer()) {
    ArrayRef<int> nodes = readers[tensor.name()];
    if (nodes.empty() || !matches(pattern, tensor.name()))
      continue;
    for (auto [number, index] : llvm::enumerate(nodes.drop_front())) {
      std::string name = tensor.name() + "." + std::to_string(number + 1);
      llvm::replace(*graph.mutable_node(index)->mutable_input(), tensor.name(),
                    name);
      renamed.push_back({name, tensor.name()});
    }
  }
  return renamed;
}

/// Gives an initializer of its own to each alias that `pattern` chooses, or if
/// there is none, to each use of the weights that it matches.
static void untie(onnx::GraphProto &graph, StringRef pattern) {
  SmallVector<Twin> added = choose(findAliases(graph), pattern);
  if (added.empty())
    added = renameUses(graph, pattern);
  if (added.empty())
    reject("cannot untie '{0}': in the main graph, no weight of that name has "
           "several uses",
           pattern);

  llvm::StringMap<const TensorProto *> initializers;
  for (const TensorProto &tensor : graph.initializer())
    initializers[tensor.name()] = &tensor;
  llvm::StringMap<StringRef> originals;
  for (const Twin &twin : added) {
    TensorProto &copy = *graph.add_initializer() = *initializers[twin.original];
    copy.set_name(twin.name);
    originals[twin.name] = twin.original;
  }
  llvm::erase_if(*graph.mutable_node(), [&](const onnx::NodeProto &node) {
    return isIdentity(node) && originals.contains(node.output(0)) &&
           originals[node.output(0)] == node.input(0);
  });
}

void onnx_import::changeSharing(ModelFile &file, const WeightSharing &sharing,
                                MLIRContext *context) {
  onnx::ModelProto &model = file.getProto();
  for (const std::string &pattern : sharing.untie)
    untie(*model.mutable_graph(), pattern);
  // Before this version, an initializer had to be an input too.
  if (!sharing.untie.empty())
    model.set_ir_version(std::max<int64_t>(model.ir_version(), 4));
  if (!sharing.tie.empty())
    tie(*model.mutable_graph(), findCopies(file, context), sharing.tie);
}
