description: The intent of a bank customer's message, among 77 (Casanueva et al., 2020).
folders: [banking77, banking_data]
hub: legacy-datasets/banking77
files:
  train: train.csv
  test: test.csv
sizes: {train: 10003, test: 3080}
columns:
  text: text
  label: [category, label]
templates:
  intent: "Message: {text}\nIntent:"
  topic: "Customer: {text}\nTopic:"
  about: "A customer wrote to the bank: \"{text}\"\nThis is about:"
