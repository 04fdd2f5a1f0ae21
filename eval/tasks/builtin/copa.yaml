description: The more plausible of two causes or effects (Roemmele, Bejan and Gordon, 2011).
kind: choice
folders: [copa, COPA]
hub: [aps/super_glue, copa]
layout: copa
files:
  validation: val.jsonl
sizes: {validation: 100}
columns: {query: query, choices: choices, label: gold}
templates:
  sentence: "{query}"
