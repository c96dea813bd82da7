#include "InnerWeights.h"

#include "Finish.h"
#include "Structure.h"

#include "llvm/ADT/MapVector.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::onnx_import;
using onnx::GraphProto;
using onnx::TensorProto;

/// `main`, and every subgraph after the graph that holds it.
static SmallVector<GraphProto *> listGraphs(GraphProto &main) {
  SmallVector<GraphProto *> graphs = {&main};
  for (size_t next = 0; next < graphs.size(); ++next)
    for (onnx::NodeProto &node : *graphs[next]->mutable_node())
      for (onnx::AttributeProto &attribute : *node.mutable_attribute())
        if (attribute.has_g())
          graphs.push_back(attribute.mutable_g());
  return graphs;
}

/// How often `graph` defines each name, apart from its subgraphs.
static StringMap<int> countDefinitions(const GraphProto &graph) {
  StringMap<int> counts;
  for (const TensorProto &tensor : graph.initializer())
    ++counts[tensor.name()];
  for (const onnx::SparseTensorProto &tensor : graph.sparse_initializer())
    ++counts[tensor.values().name()];
  for (const onnx::ValueInfoProto &input : graph.input())
    counts.try_emplace(input.name(), 1);
  for (const onnx::NodeProto &node : graph.node())
    for (const std::string &output : node.output())
      ++counts[output];
  return counts;
}

static bool holdsFloats(const TensorProto &tensor) {
  return is_contained({TensorProto::FLOAT, TensorProto::DOUBLE,
                       TensorProto::FLOAT16, TensorProto::BFLOAT16},
                      static_cast<int64_t>(tensor.data_type()));
}

std::vector<InnerTensor> onnx_import::findInnerTensors(GraphProto &main) {
  SmallVector<GraphProto *> graphs = listGraphs(main);
  std::vector<InnerTensor> found;
  if (graphs.size() == 1)
    return found;

  StringMap<int> counts = countDefinitions(main);
  for (GraphProto *graph : drop_begin(graphs)) {
    StringMap<int> own = countDefinitions(*graph);
    // A name that is defined twice stays, and is refused later.
    auto add = [&](TensorProto *tensor, StringRef name, bool isInitializer) {
      if (holdsFloats(*tensor) && !name.empty() && own.lookup(name) == 1)
        found.push_back({graph, tensor, isInitializer, name.str(), name.str()});
    };
    for (TensorProto &tensor : *graph->mutable_initializer())
      add(&tensor, tensor.name(), /*isInitializer=*/true);
    for (onnx::NodeProto &node : *graph->mutable_node())
      if (getConstantTensor(node))
        add(node.mutable_attribute(0)->mutable_t(), node.output(0),
            /*isInitializer=*/false);
    for (const auto &[name, count] : own)
      counts[name] += count;
    // An output must still be defined in its own graph.
    for (const onnx::ValueInfoProto &output : graph->output())
      ++counts[output.name()];
  }

  StringMap<int> suffixes;
  for (InnerTensor &inner : found)
    if (counts[inner.name] > 1)
      while (!counts.try_emplace(inner.name, 1).second)
        inner.name =
            inner.localName + "." + std::to_string(++suffixes[inner.localName]);
  return found;
}

/// Before version 4, an initializer had to be an input too.
static void dropInitializedInputs(GraphProto &graph) {
  StringSet<> names;
  for (const TensorProto &tensor : graph.initializer())
    names.insert(tensor.name());
  eraseNamed(*graph.mutable_input(), names);
}

/// An empty tensor in `main`, of the same kind as `inner`.
static TensorProto *makeRoom(GraphProto &main, const InnerTensor &inner) {
  if (inner.isInitializer)
    return main.add_initializer();
  onnx::NodeProto &node = *main.add_node();
  node.set_op_type("Constant");
  node.add_output(inner.name);
  onnx::AttributeProto &value = *node.add_attribute();
  value.set_name("value");
  value.set_type(onnx::AttributeProto::TENSOR);
  return value.mutable_t();
}

/// Makes `graph` read from outside the tensors that have left it.
static void replaceByUses(GraphProto &graph, ArrayRef<InnerTensor> moved) {
  StringSet<> names;
  for (const InnerTensor &inner : moved)
    names.insert(inner.localName);
  eraseNamed(*graph.mutable_initializer(), names);
  eraseNamed(*graph.mutable_value_info(), names);
  erase_if(*graph.mutable_node(), [&](const onnx::NodeProto &node) {
    return getConstantTensor(node) && names.contains(node.output(0));
  });
  for (const InnerTensor &inner : moved) {
    if (inner.name == inner.localName)
      continue;
    onnx::NodeProto &node = *graph.add_node();
    node.set_op_type("Identity");
    node.add_input(inner.name);
    node.add_output(inner.localName);
  }
}

StringSet<> onnx_import::liftInnerWeights(ModelFile &file,
                                          const ImportOptions &options,
                                          mlir::MLIRContext *context) {
  GraphProto &main = *file.getProto().mutable_graph();
  if (file.getProto().ir_version() < 4)
    for (SmallVector<GraphProto *> graphs = listGraphs(main);
         GraphProto *graph : drop_begin(graphs))
      dropInitializedInputs(*graph);

  std::vector<InnerTensor> found = findInnerTensors(main);
  auto looksLearned = [&](const TensorProto &tensor) {
    return holdsFloats(tensor) && !tensor.dims().empty() &&
           !holdsRoundNumber(file, tensor, context);
  };
  // As in the main graph, Constant nodes count only if no initializer does.
  bool hasInitializers =
      !found.empty() && (any_of(main.initializer(), looksLearned) ||
                         any_of(found, [&](const InnerTensor &inner) {
                           return inner.isInitializer &&
                                  looksLearned(*inner.tensor);
                         }));
  StringSet<> squashed = findSquashed(main), lifted;
  MapVector<GraphProto *, SmallVector<InnerTensor, 1>> moved;
  for (const InnerTensor &inner : found) {
    bool isWeight =
        inner.isInitializer
            ? looksLearned(*inner.tensor) || squashed.contains(inner.localName)
            : looksLearned(*inner.tensor) && !hasInitializers;
    if (!isWeight && !matchesAny(options.parameters, inner.name) &&
        !matchesAny(options.weights, inner.name))
      continue;
    TensorProto *room = makeRoom(main, inner);
    room->Swap(inner.tensor);
    room->set_name(inner.name);
    inner.tensor->set_name(inner.localName);
    lifted.insert(inner.name);
    moved[inner.owner].push_back(inner);
  }
  for (auto &[graph, tensors] : moved)
    replaceByUses(*graph, tensors);
  return lifted;
}
