// What libonnx knows about a node that has no rule: the body that defines it,
// or else the types of its results.

#include "Importer.h"
#include "Rules.h"
#include "Structure.h"

#include <onnx/checker.h>
#include <onnx/defs/schema.h>
#include <onnx/shape_inference/implementation.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static const onnx::OpSchema *findSchema(const onnx::NodeProto &node,
                                        const Scope &scope) {
  StringRef domain = getDomain(node.domain());
  return onnx::OpSchemaRegistry::Schema(
      node.op_type(), static_cast<int>(scope.opsets.lookup(domain)),
      domain.str());
}

onnx::TypeProto Importer::toProto(Type type) {
  onnx::TypeProto proto;
  if (auto unknown = dyn_cast<UnknownType>(type)) {
    if (!proto.ParseFromString(unknown.getProto().str()))
      proto.Clear();
    return proto;
  }
  auto array = cast<ArrayType>(type);
  proto.mutable_tensor_type()->set_elem_type(
      getDataType(array.getElementType()));
  onnx::TensorShapeProto *shape = proto.mutable_tensor_type()->mutable_shape();
  for (Extent extent : array.getShape()) {
    if (extent.isConstant()) {
      shape->add_dim()->set_dim_value(extent.getOffset());
      continue;
    }
    shape->add_dim()->set_dim_param(extent.str());
    namedExtents[extent.str()] = extent;
  }
  return proto;
}

Type Importer::fromProto(const onnx::TypeProto &type, StringRef name) {
  const onnx::TypeProto::Tensor &tensor = type.tensor_type();
  Type elementType =
      onnx_import::getElementType(tensor.elem_type(), b.getContext());
  if (!elementType || !tensor.has_shape())
    return b.getType<UnknownType>(b.getStringAttr(type.SerializeAsString()));
  Shape shape;
  for (const onnx::TensorShapeProto::Dimension &dim : tensor.shape().dim()) {
    auto named = namedExtents.find(dim.dim_param());
    if (dim.has_dim_value() && dim.dim_value() >= 0)
      shape.push_back(dim.dim_value());
    else if (named != namedExtents.end())
      shape.push_back(facts.simplify(named->second));
    else
      shape.push_back(newCount(name));
  }
  return ArrayType::get(shape, elementType);
}

std::string Importer::serialize(onnx::NodeProto node) {
  file.embed(node, b.getContext());
  return node.SerializeAsString();
}

/// A file may come from an ONNX in which the op has gained an attribute, and to
/// ignore that would give wrong values. Older exporters wrote stray ones, which
/// mean nothing.
void Importer::checkAttributesAreKnown(const onnx::NodeProto &node,
                                       const Scope &scope, const Rule &rule,
                                       const Node &view) {
  constexpr int64_t firstRecentOpset = 24;
  const onnx::OpSchema *schema = findSchema(node, scope);
  auto isKnown = [&](const std::string &name) {
    if (rule.mayGainAttributes)
      return llvm::is_contained(rule.ignored, name);
    return !schema || view.opset < firstRecentOpset ||
           schema->attributes().contains(name);
  };
  for (const onnx::AttributeProto &attribute : node.attribute())
    if (!view.hasRead(attribute) && !isKnown(attribute.name()))
      unsupported("its attribute '{0}' is not known", attribute.name());
}

Results Importer::expand(const onnx::NodeProto &node, const Scope &scope) {
  const onnx::OpSchema *schema = findSchema(node, scope);
  if (!schema ||
      !(schema->HasFunction() || schema->HasContextDependentFunction()))
    unsupported("the op is not supported");

  std::vector<onnx::TypeProto> types;
  for (const std::string &name : node.input()) {
    Value input = scope.lookup(name);
    if (input && !isa<ArrayType>(input.getType()))
      unsupported("'{0}' is not a tensor of a known type and rank", name);
    types.push_back(input ? toProto(input.getType()) : onnx::TypeProto());
  }
  onnx::FunctionProto function;
  int opset = static_cast<int>(scope.opsets.lookup(getDomain(node.domain())));
  try {
    schema->Verify(node);
    if (schema->HasContextDependentFunction()) {
      if (!schema->BuildContextDependentFunction(
              onnx::FunctionBodyBuildContextImpl(node, types), function))
        function.Clear();
    } else if (const onnx::FunctionProto *body = schema->GetFunction(opset)) {
      function = *body;
    }
  } catch (const onnx::checker::ValidationError &error) {
    // In an opset that libonnx does not know, the op may have grown.
    const auto &ranges =
        onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map();
    if (auto known = ranges.find(schema->domain());
        known != ranges.end() && opset > known->second.second)
      unsupported("opset {0} is not known for it: {1}", opset, error.what());
    reject("{0}", error.what());
  } catch (const std::exception &error) {
    unsupported("ONNX gives no definition for it: {0}", error.what());
  }
  if (function.node().empty())
    unsupported("ONNX gives no definition for it with these inputs");

  for (const auto &[name, attribute] : schema->attributes())
    if (attribute.default_value.has_type())
      *function.add_attribute_proto() = attribute.default_value;
  return callFunction(function, node, scope,
                      {.isPartOfNode = true, .isAnonymous = true});
}

std::vector<onnx::TypeProto> Importer::inferTypes(const onnx::NodeProto &node,
                                                  const Scope &scope) {
  std::vector<onnx::TypeProto> types(node.output_size());
  const onnx::OpSchema *schema = findSchema(node, scope);
  if (!schema)
    return types;

  onnx::GraphProto graph;
  *graph.add_node() = node;
  file.embed(*graph.mutable_node(0), b.getContext());
  llvm::SetVector<StringRef> names(llvm::from_range, getCaptures(node));
  names.insert_range(node.input());
  for (StringRef name : names) {
    Value input = scope.lookup(name);
    if (!input)
      continue;
    onnx::ValueInfoProto *info = graph.add_input();
    info->set_name(name.str());
    *info->mutable_type() = toProto(input.getType());
    // Inference follows the pointers that it is given without looking.
    if (info->type().value_case() == onnx::TypeProto::VALUE_NOT_SET)
      return types;
    if (auto constant = input.getDefiningOp<ConstantOp>()) {
      Tensor elements = toTensor(constant.getValue());
      onnx::TensorProto *tensor = graph.add_initializer();
      tensor->set_name(name.str());
      tensor->set_data_type(info->type().tensor_type().elem_type());
      tensor->mutable_dims()->Add(elements.getShape().begin(),
                                  elements.getShape().end());
      tensor->set_raw_data(elements.getBytes().data(),
                           elements.getBytes().size());
    }
  }

  std::unordered_map<std::string, int> versions;
  for (const auto &[domain, version] : scope.opsets)
    versions[domain.str()] = static_cast<int>(version);
  try {
    schema->Verify(node);
    onnx::shape_inference::InferShapes(&graph, versions);
  } catch (const std::exception &) {
    return types;
  }
  for (const onnx::ValueInfoProto &info : graph.value_info())
    for (auto [name, type] : llvm::zip(node.output(), types))
      if (name == info.name())
        type = info.type();
  return types;
}

Results Importer::importOpaque(const onnx::NodeProto &node, const Scope &scope,
                               StringRef reason, TypeRange known) {
  // In a function, a name may stand for an argument that was left out.
  onnx::NodeProto kept = node;
  SmallVector<Value> inputs;
  for (std::string &name : *kept.mutable_input()) {
    if (Value input = scope.lookup(name))
      inputs.push_back(input);
    else
      name.clear();
  }
  SmallVector<StringRef> captures = getCaptures(node);
  for (StringRef name : captures) {
    inputs.push_back(scope.lookup(name));
    if (!inputs.back())
      reject("its subgraph reads '{0}', which is not given", name);
  }

  // What a file declares may be stale, so inference comes first.
  std::vector<onnx::TypeProto> inferred = inferTypes(kept, scope);
  SmallVector<Type> types;
  for (auto [index, name, type] : llvm::enumerate(node.output(), inferred)) {
    if (name.empty())
      continue;
    if (index < known.size()) {
      types.push_back(known[index]);
      continue;
    }
    const onnx::TypeProto *declared = declaredTypes.lookup(name);
    bool isDeclared = declared && scope.depth == 0 &&
                      !type.tensor_type().has_shape() &&
                      (declared->tensor_type().has_shape() ||
                       type.value_case() == onnx::TypeProto::VALUE_NOT_SET);
    types.push_back(fromProto(isDeclared ? *declared : type, name));
  }

  bool hasSubgraph = llvm::any_of(node.attribute(), [](const auto &attribute) {
    return attribute.has_g();
  });
  auto op = b.create<OpaqueOp>(types, inputs, node.op_type(), serialize(kept),
                               hasSubgraph ? b.getStrArrayAttr(captures)
                                           : ArrayAttr());
  op->setAttr("reason", b.getStringAttr(reason));
  catchUp();

  Results results;
  unsigned next = 0;
  for (const std::string &name : node.output())
    results.push_back(name.empty() ? Value() : op.getResult(next++));
  return results;
}
