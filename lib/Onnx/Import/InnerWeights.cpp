#include "InnerWeights.h"

#include "ModelFile.h"
#include "Structure.h"

#include "llvm/ADT/MapVector.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::onnx_import;
using onnx::GraphProto;
using onnx::TensorProto;
using Renaming = StringMap<std::string>;

static SmallVector<GraphProto *> getSubgraphs(GraphProto &graph) {
  SmallVector<GraphProto *> subgraphs;
  for (onnx::NodeProto &node : *graph.mutable_node())
    for (onnx::AttributeProto &attribute : *node.mutable_attribute())
      if (attribute.has_g())
        subgraphs.push_back(attribute.mutable_g());
  return subgraphs;
}

/// How often `graph` defines each name, apart from its subgraphs.
static StringMap<int> countDefinitions(const GraphProto &graph) {
  StringMap<int> counts;
  for (const onnx::ValueInfoProto &input : graph.input())
    ++counts[input.name()];
  for (const TensorProto &tensor : graph.initializer())
    ++counts[tensor.name()];
  for (const onnx::SparseTensorProto &tensor : graph.sparse_initializer())
    ++counts[tensor.values().name()];
  for (const onnx::NodeProto &node : graph.node())
    for (const std::string &output : node.output())
      ++counts[output];
  return counts;
}

static bool mayBeParameter(const TensorProto &tensor) {
  return !tensor.dims().empty() &&
         is_contained({TensorProto::FLOAT, TensorProto::DOUBLE,
                       TensorProto::FLOAT16, TensorProto::BFLOAT16},
                      static_cast<int64_t>(tensor.data_type()));
}

static void addWeightsOf(GraphProto &graph, std::vector<InnerWeight> &weights) {
  // An output must be defined in its own graph.
  StringMap<int> counts = countDefinitions(graph);
  for (const onnx::ValueInfoProto &output : graph.output())
    counts.erase(output.name());
  auto add = [&](TensorProto *tensor, StringRef name, bool isInitializer) {
    if (mayBeParameter(*tensor) && !name.empty() && counts.lookup(name) == 1)
      weights.push_back({&graph, tensor, isInitializer, name.str()});
  };
  for (TensorProto &tensor : *graph.mutable_initializer())
    add(&tensor, tensor.name(), /*isInitializer=*/true);
  for (onnx::NodeProto &node : *graph.mutable_node())
    if (getConstantTensor(node))
      add(node.mutable_attribute(0)->mutable_t(), node.output(0),
          /*isInitializer=*/false);
}

std::vector<InnerWeight> onnx_import::findInnerWeights(GraphProto &main) {
  SmallVector<GraphProto *> graphs = {&main};
  std::vector<InnerWeight> weights;
  for (size_t index = 0; index < graphs.size(); ++index) {
    graphs.append(getSubgraphs(*graphs[index]));
    if (index > 0)
      addWeightsOf(*graphs[index], weights);
  }
  auto isInitializer = std::mem_fn(&InnerWeight::isInitializer);
  if (any_of(main.initializer(), mayBeParameter) ||
      any_of(weights, isInitializer))
    erase_if(weights, std::not_fn(isInitializer));
  if (weights.empty())
    return weights;

  StringMap<int> counts, suffixes;
  for (GraphProto *graph : graphs)
    for (const auto &[name, count] : countDefinitions(*graph))
      counts[name] += count;
  for (InnerWeight &weight : weights) {
    weight.name = weight.localName;
    if (counts[weight.name] == 1)
      continue;
    while (!counts.try_emplace(weight.name, 1).second)
      weight.name =
          weight.localName + "." + std::to_string(++suffixes[weight.localName]);
  }
  return weights;
}

static void renameUses(GraphProto &graph, const Renaming &renaming) {
  auto rename = [&](std::string &name) {
    if (auto found = renaming.find(name); found != renaming.end())
      name = found->second;
  };
  for (onnx::NodeProto &node : *graph.mutable_node())
    for_each(*node.mutable_input(), rename);
  for (onnx::ValueInfoProto &output : *graph.mutable_output())
    rename(*output.mutable_name());
  for (GraphProto *inner : getSubgraphs(graph)) {
    Renaming visible = renaming;
    for (const auto &definition : countDefinitions(*inner))
      visible.erase(definition.getKey());
    renameUses(*inner, visible);
  }
}

StringSet<> onnx_import::liftInnerWeights(GraphProto &main) {
  StringSet<> lifted;
  MapVector<GraphProto *, Renaming> renamings;
  for (InnerWeight &weight : findInnerWeights(main)) {
    lifted.insert(weight.name);
    renamings[weight.owner][weight.localName] = weight.name;
    TensorProto *moved = nullptr;
    if (weight.isInitializer) {
      moved = main.add_initializer();
    } else {
      onnx::NodeProto &node = *main.add_node();
      node.set_op_type("Constant");
      node.add_output(weight.name);
      onnx::AttributeProto &value = *node.add_attribute();
      value.set_name("value");
      value.set_type(onnx::AttributeProto::TENSOR);
      moved = value.mutable_t();
    }
    moved->Swap(weight.tensor);
    moved->set_name(weight.name);
    weight.tensor->set_name(weight.localName);
  }

  // Outer graphs go first, while inner ones still hide their own names.
  for (auto &[graph, renaming] : renamings) {
    renameUses(*graph, renaming);
    StringSet<> names(from_range, renaming.keys());
    eraseNamed(*graph->mutable_initializer(), names);
    eraseNamed(*graph->mutable_value_info(), names);
    erase_if(*graph->mutable_node(), [&](const onnx::NodeProto &node) {
      return getConstantTensor(node) && names.contains(node.output(0));
    });
  }
  return lifted;
}
