# The prompt of humaneval_instruct's version 2, on which Dream's authors scored. Its first fence is never closed.
include: humaneval_chat.yaml
task: humaneval_dream
doc_to_text: "Write a solution to the following problem and make sure that it passes the tests:\n```{{prompt}}"
gen_prefix: "Here is the completed function:\n```python\n{{prompt}}\n"
