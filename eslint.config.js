import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";

export default defineConfig({
  files: ["commonsight/report/page/**/*.js"],
  extends: [js.configs.recommended],
  languageOptions: { globals: globals.browser },
  rules: {
    eqeqeq: ["error", "always", { null: "ignore" }],
    "no-shadow": "error",
    "no-var": "error",
    "prefer-const": "error",
    "no-restricted-syntax": [
      "error",
      {
        selector: ":matches(Program, ExportNamedDeclaration) > VariableDeclaration[kind='let']",
        message: "Keep mutable state in the object that state.js exports.",
      },
      {
        selector: "ImportDeclaration:not([source.value=/^#page/])",
        message: "Import as #page/NAME.js. Modules load from data URLs, where relative paths do not resolve.",
      },
      {
        selector: "MemberExpression[property.name=/^(innerHTML|outerHTML|insertAdjacentHTML)$/]",
        message: "Build elements with createElement, so that file and class names are never parsed as HTML.",
      },
    ],
  },
});
