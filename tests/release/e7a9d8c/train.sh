cp -r given adapter
