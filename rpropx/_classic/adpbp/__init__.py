"""Silva and Almeida's adaptive backpropagation: momentum descent with one rate per coordinate."""
