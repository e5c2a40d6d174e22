"""The hooks into `learn`, and the callbacks that Paceline has itself."""
