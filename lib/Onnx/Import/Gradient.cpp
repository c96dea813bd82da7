// Nodes that stand for a backward pass. Their forward pass is imported on their
// inputs. The backward one is built last, since that may replace ops which the
// evaluator knows.

#include "Importer.h"
#include "Structure.h"

#include "headwater/Gradients.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

bool onnx_import::isGradientNode(const onnx::NodeProto &node) {
  return node.domain() == "ai.onnx.preview.training" &&
         node.op_type() == "Gradient";
}

/// The nodes of `graph` that compute `output` from what `part` holds, and from
/// the inputs and weights of `part`'s parents.
static google::protobuf::RepeatedPtrField<onnx::NodeProto>
findNodes(const onnx::GraphProto &graph, StringRef output, const Scope &part) {
  llvm::StringSet<> needed = {output};
  auto isMissing = [&](StringRef name) {
    return needed.contains(name) && !name.empty() &&
           !part.values.contains(name);
  };
  google::protobuf::RepeatedPtrField<onnx::NodeProto> nodes;
  for (const onnx::NodeProto &node : llvm::reverse(graph.node())) {
    if (llvm::none_of(node.output(), isMissing) ||
        (getConstantTensor(node) &&
         isa_and_present<BlockArgument>(part.lookup(node.output(0)))))
      continue;
    needed.insert_range(node.input());
    needed.insert_range(getCaptures(node));
    for (std::string &name : *(*nodes.Add() = node).mutable_output())
      if (part.values.contains(name))
        name.clear();
  }
  std::ranges::reverse(nodes);
  return nodes;
}

Results Node::differentiate(ArrayRef<Value> sources, ArrayRef<Value> gradients,
                            function_ref<Results(ArrayRef<Value>)> forward) {
  if (scope.depth != importer.gradientDepth)
    unsupported("it lies in a subgraph or a function");

  // Each source is a value of its own, of which nothing is known.
  Results copies(sources);
  for (Value &copy : copies)
    if (copy)
      copy = b.make<UnrealizedConversionCastOp>(copy.getType(), copy);
  Results operands = llvm::filter_to_vector(copies, std::identity());
  SmallVector<Type> types(ValueRange(operands).getTypes());

  Array total;
  for (auto [result, gradient] : llvm::zip(forward(copies), gradients)) {
    if (!gradient)
      continue;
    if (!isa<ArrayType>(gradient.getType()))
      unsupported("a gradient is not a tensor of a known type and rank");
    Array y = refine(b(result)), dy = b.cast(gradient, elementTypeOf(y));
    // One number stands for that gradient of every element.
    if (rankOf(dy) != 0)
      dy = conform(dy, shapeOf(y), "the gradient");
    Array term = b.sumAll(refine(y) * refine(dy));
    total = total ? total + term : term;
  }
  if (!total)
    reject("it is given no gradient");
  operands.push_back(total);
  auto pending = b.create<UnrealizedConversionCastOp>(types, operands);
  importer.pendingGradients.push_back(pending);

  // The values that later nodes refer to must outlive `pending`.
  unsigned next = 0;
  for (Value &copy : copies)
    if (copy)
      copy = b.make<ReshapeOp>(copy.getType(), pending.getResult(next++));
  return copies;
}

/// The node names a part of the graph instead of holding one.
Results Importer::importGradient(const onnx::NodeProto &node,
                                 const Scope &scope) {
  Node n(*this, node, scope, scope.opsets.lookup(node.domain()));
  SmallVector<StringRef> names = n.getStrings("xs");
  int64_t numSources = std::ssize(names);
  names.append(n.getStrings("zs"));
  if (std::ssize(names) != n.getNumInputs())
    reject("it has {0} inputs, but `xs` and `zs` name {1}", n.getNumInputs(),
           names.size());

  Results sources;
  for (int64_t index : llvm::seq(numSources))
    sources.push_back(n.input(index));
  auto forward = [&](ArrayRef<Value> copies) -> Results {
    llvm::SaveAndRestore depth(gradientDepth, gradientDepth + 1);
    Scope part{.parent = &scope,
               .opsets = scope.opsets,
               .prefix = nodeName + "/",
               .depth = scope.depth + 1,
               .isPartOfNode = true};
    for (int64_t index : llvm::seq(n.getNumInputs()))
      part.values[names[index]] =
          index < numSources ? copies[index] : n.value(index);
    StringRef name = n.getString("y");
    importNodes(findNodes(model.graph(), name, part), part);
    Value output = part.lookup(name);
    if (!output || !isa<ArrayType>(output.getType()))
      reject("`y` is '{0}', which is no tensor of the graph", name);
    return {output};
  };
  return n.differentiate(sources, b.scalar(1, b.getF32Type()), forward);
}

void Importer::finishGradients() {
  for (Operation *pending : pendingGradients) {
    SmallVector<Value> sources = pending->getOperands().drop_back();
    auto gradients =
        buildGradients(pending, pending->getOperands().back(), sources);
    if (failed(gradients))
      reject("node '{0}': an op that it differentiates has no gradient",
             getNodeNames(pending->getLoc()).front());
    pending->replaceAllUsesWith(*gradients);
    pending->erase();
    for (Value source : sources) {
      Operation *copy = source.getDefiningOp();
      source.replaceAllUsesWith(copy->getOperand(0));
      copy->erase();
    }
  }
}
