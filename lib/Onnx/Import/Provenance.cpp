#include "Provenance.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::onnx_import;

/// A line for each input, such as "p_fc_bias: PARAMETER target='fc.bias'".
static constexpr StringLiteral kSignatureKey =
    "pkg.torch.export.ExportedProgram.graph_signature";
/// All that a value was computed from, such as "['fc.weight', 'val_3']".
static constexpr StringLiteral kFoldedKey =
    "pkg.onnxscript.optimizer.folded_from";
/// Marks the exporter's own nodes.
static constexpr StringLiteral kNodeKey = "pkg.torch.onnx.fx_node";

static SmallVector<StringRef> listQuoted(StringRef text) {
  SmallVector<StringRef> pieces, quoted;
  text.split(pieces, '\'');
  for (size_t i = 1; i < pieces.size(); i += 2)
    quoted.push_back(pieces[i]);
  return quoted;
}

StringMap<bool> onnx_import::readProvenance(const onnx::GraphProto &graph) {
  StringMap<bool> isParameter;
  for (StringRef line : split(getMetadata(graph, kSignatureKey), '\n'))
    if (auto [head, target] = line.split(" target="); !target.empty())
      for (StringRef name : listQuoted(target))
        isParameter[name] = head.ends_with(": PARAMETER");
  // A model without parameters may still be trained, through its constants.
  if (!is_contained(make_second_range(isParameter), true))
    return {};

  // A batch norm that is folded into "conv.weight" leaves "conv.weight_bias".
  auto stemsFromParameter = [&](StringRef name) {
    return isParameter.lookup(name) ||
           isParameter.lookup(name.rsplit('_').first);
  };
  StringMap<bool> known = isParameter;
  for (const onnx::ValueInfoProto &info : graph.value_info())
    if (auto sources = listQuoted(getMetadata(info, kFoldedKey));
        !sources.empty())
      known.try_emplace(info.name(), any_of(sources, stemsFromParameter));
  // Older exporters do not say what they have folded.
  if (known.size() == isParameter.size())
    return known;

  // What remains was added later, or is a number from an op's formula.
  StringSet<> readByOthers;
  for (const onnx::NodeProto &node : graph.node())
    if (getMetadata(node, kNodeKey).empty())
      readByOthers.insert_range(node.input());
  for (const onnx::TensorProto &tensor : graph.initializer())
    if (count(tensor.dims(), 1) == tensor.dims_size() &&
        !readByOthers.contains(tensor.name()))
      known.try_emplace(tensor.name(), stemsFromParameter(tensor.name()));
  return known;
}
