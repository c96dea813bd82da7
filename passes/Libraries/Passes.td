include "mlir/Pass/PassBase.td"

def CallConvolutionsPass : Pass<"call-convolutions", "mlir::ModuleOp"> {
  let summary = "Hands convolutions to libraries, with their channels last";
  let description = [{
        conv(x, w)  ->  transpose(plan.convolution(transpose(x), transpose(w)))

    Those of f64, or of more than three spatial axes, stay to be decomposed.
  }];
  let options = [
    Option<"gpu", "gpu", "bool", "true", "Whether the library is cuDNN">,
    Option<"allowTf32", "allow-tf32", "bool", "false",
           "Let f32 convolutions round their factors to ten bits">];
  let dependentDialects = ["headwater::plan::PlanDialect"];
}

def CallLibrariesPass : Pass<"call-libraries", "mlir::ModuleOp"> {
  let summary = "Hands products and attention to libraries, on strided views";
  let description = [{
        scale * matmul(transpose(slice(x)), w) + bias
          ->  plan.matmul(plan.view(x), w, bias, scale)

    An operand is copied only if no strides describe it. Products of integers
    and of f64 stay, and become kernels. Opaque nodes are reported, all at once.
    On a GPU, the gradient of an attention with few keys takes runs of queries.
  }];
  let options = [
    Option<"gpu", "gpu", "bool", "true", "Whether the libraries are NVIDIA's">,
    Option<"allowTf32", "allow-tf32", "bool", "false",
           "Let f32 products round their factors to ten bits">,
    Option<"onlyWithGelu", "only-with-gelu", "bool", "false",
           "Take just the products that can give a gelu too, and that gelu">,
    Option<"hopper", "hopper", "bool", "false",
           "Let those take the exact gelu too, and a gelu's slope">];
  let dependentDialects = ["headwater::plan::PlanDialect"];
}
