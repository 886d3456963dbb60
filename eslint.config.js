import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".venv/", "runs/", "service/"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "A provider's words must stay text.",
        })),
      ],
    },
  },
];
