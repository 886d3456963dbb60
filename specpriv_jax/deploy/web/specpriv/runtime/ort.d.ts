// An export puts onnxruntime-web here, as ort.js. This gives the type checker its types.
export * from "onnxruntime-web";
